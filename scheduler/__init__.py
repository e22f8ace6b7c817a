"""Turns requests into step plans: admission, pages, the radix cache, chunking and preemption."""
