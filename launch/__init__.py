"""Starts an entry point once per rank, and watches it."""
