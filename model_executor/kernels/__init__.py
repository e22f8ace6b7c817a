"""Kernels. `reference/` and `triton/` hold the same functions, in files of the same names."""
