"""Reads a checkpoint's `quantization_config`, which says the format of each of its modules."""
