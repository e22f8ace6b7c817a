"""Plain torch: what the CPU runs, and what the Triton kernels are tested against."""
