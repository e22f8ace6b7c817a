"""The attention work of one step, planned once and used by every layer."""
