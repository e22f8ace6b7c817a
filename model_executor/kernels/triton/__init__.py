"""Triton kernels. The function of the same name in `reference/` says what each computes."""
