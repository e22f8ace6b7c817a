"""Compiles each form of `hopper_gemm` for an H100, with no GPU, and prints ptxas's reports."""

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from model_executor.kernels.fp8_matrix import Fp8Matrix
from model_executor.kernels.triton import fp8_hopper
from model_executor.kernels.triton.fp8_rows import Fp8Rows


class OfflineDriver:
    def __init__(self, capability=90):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps a target and its kernels for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def compile_kernel(**arguments):
            compiled = self.kernel.warmup(grid=grid, **arguments)
            print(f"{compiled.metadata.shared} bytes of shared memory")

        return compile_kernel


def main():
    driver.set_active(OfflineDriver())
    knobs.compilation.always_compile = knobs.nvidia.dump_ptxas_log = True
    fp8_hopper._fp8_hopper_gemm = CompileOnly(fp8_hopper._fp8_hopper_gemm)
    cpu, tiles = torch.device("cpu"), torch.empty(3, 3, dtype=torch.int32)
    x = Fp8Rows.allocate(256, 4096, cpu)
    weight = Fp8Matrix(torch.empty(8192, 4096, dtype=x.values.dtype), torch.empty(64, 32))
    for table in (tiles, None):
        fp8_hopper.hopper_gemm(x, weight, Fp8Rows.allocate(256, 4096, cpu), table)
        fp8_hopper.hopper_gemm(x, weight, torch.empty(256, 8192, dtype=torch.bfloat16), table)


if __name__ == "__main__":
    main()
