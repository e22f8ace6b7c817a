"""Compiles the 4-bit GEMM's forms for an H100, with no GPU, and prints ptxas's reports."""

import torch
from compile_fp8_hopper import CompileOnly, OfflineDriver
from triton import knobs
from triton.runtime import driver

from model_executor.kernels.four_bit_matrix import FourBitMatrix
from model_executor.kernels.triton import four_bit
from model_executor.kernels.triton.expert_tiles import Epilogue
from model_executor.kernels.triton.routing import Routes


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def matrix(encoding, group, has_zeros, *shape):
    return FourBitMatrix.allocate(encoding, group, has_zeros, shape, torch.bfloat16, "meta")


def main():
    driver.set_active(OfflineDriver())
    knobs.compilation.always_compile = knobs.nvidia.dump_ptxas_log = True
    four_bit.four_bit_hopper_gemm = CompileOnly(four_bit.four_bit_hopper_gemm)
    four_bit.four_bit_linear(empty(1, 4096), matrix("int4", 128, True, 4096, 4096), partials=True)
    four_bit.four_bit_gated(empty(64, 4096), matrix("nvfp4", 16, False, 8192, 4096))
    ints, epilogue = empty(1, dtype=torch.int32), Epilogue(empty(32, 2, 2880), "swiglu_oai", 7.0)
    for tokens, counts in ((1, None), (8192, ints)):
        routes, gate_up = Routes(empty(tokens, 4), counts, ints), (32, 2, 2880, 2880)
        weights = matrix("mxfp4", 32, False, *gate_up)
        four_bit.four_bit_expert_gemm(empty(tokens, 2880), weights, routes, 32, epilogue, False)


if __name__ == "__main__":
    main()
