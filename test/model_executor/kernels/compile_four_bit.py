"""Compiles the 4-bit GEMM's forms with no GPU, and prints ptxas's reports."""

from functools import partial
from unittest.mock import patch

from compile_fp8_hopper import CompileOnly, OfflineDriver
from gpus import A100, B200, L40S, RTX_5090
from kernel_workloads import BF16, empty, ints
from triton import knobs
from triton.runtime import driver

from model_executor.kernels.four_bit_matrix import FourBitMatrix
from model_executor.kernels.gpu import H100
from model_executor.kernels.triton import four_bit
from model_executor.kernels.triton.expert_tiles import Epilogue
from model_executor.kernels.triton.routing import Routes


def dense(tokens, *layout):
    matrix = FourBitMatrix.allocate(*layout, (4096, 4096), BF16, "meta")
    four_bit.four_bit_linear(empty(tokens, 4096), matrix, partials=True)


def head(tokens, *layout):
    matrix = FourBitMatrix.allocate(*layout, (151936, 4096), BF16, "meta")
    four_bit.four_bit_linear(empty(tokens, 4096), matrix, empty(tokens, 151936).float())


def experts(tokens):
    """The gated GEMM of gpt-oss-20b."""
    matrix = FourBitMatrix.allocate("mxfp4", 32, False, (32, 2, 2880, 2880), BF16, "meta")
    routes = Routes(empty(tokens, 4), ints(32) if tokens > 16 else None, ints(1))
    epilogue = Epilogue(empty(32, 2, 2880), "swiglu_oai", 7.0)
    four_bit.four_bit_expert_gemm(empty(tokens, 2880), matrix, routes, 32, epilogue, False)


CASES = [
    (H100, partial(dense, 1, "int4", 128, True)),
    (H100, partial(dense, 2048, "int4", 32, True)),
    (H100, partial(head, 256, "nvfp4", 16, False)),
    (H100, partial(head, 128, "int4", 16, True)),
    (H100, partial(experts, 1)),
    (H100, partial(experts, 8192)),
    (A100, partial(dense, 16, "nvfp4", 16, False)),
    (L40S, partial(dense, 64, "int4", 32, True)),
    (RTX_5090, partial(experts, 8192)),
    (B200, partial(dense, 1, "int4", 128, False)),
]


def main():
    knobs.compilation.always_compile = knobs.nvidia.dump_ptxas_log = True
    knobs.compilation.disable_line_info = True
    kernel = four_bit.four_bit_gluon_gemm
    for gpu, work in CASES:
        with (
            patch("model_executor.kernels.gpu.describe_gpu", return_value=gpu),
            patch.object(four_bit, "four_bit_gluon_gemm", CompileOnly(kernel)),
        ):
            driver.set_active(OfflineDriver(10 * gpu.capability[0] + gpu.capability[1]))
            work()
        print(f"{gpu.name} has {gpu.shared_memory}")


if __name__ == "__main__":
    main()
