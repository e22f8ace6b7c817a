"""Operands and tolerances for the FP8 kernels' tests."""

import torch

from model_executor.kernels.fp8_matrix import Fp8Matrix, to_e4m3

# The norm of the error over that of the result. Rounding to three bits costs 2.7% each time.
ONE_GEMM, GATED_MLP = 0.03, 0.06


def assert_within(actual, expected, share):
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    print(f"error {error:.4f}")
    assert error < share


def uneven(bench, *shape):
    """Each block has its own size, so that a wrong scale shows."""
    gains = torch.rand(*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128)) * 3 + 0.3
    gains = gains.repeat_interleave(128, -1).repeat_interleave(128, -2)
    return bench.random(*shape) * gains[..., : shape[-2], : shape[-1]].to(bench.device, bench.dtype)


def weight(bench, *shape):
    return Fp8Matrix.quantize(uneven(bench, *shape) * shape[-1] ** -0.5 / 2)


def weight_by_row(bench, *shape):
    scales = (torch.rand(*shape[:-1], 1, device=bench.device) * 3 + 0.3) * shape[-1] ** -0.5 / 2
    return Fp8Matrix(to_e4m3(bench.random(*shape)), scales, by_row=True)


def rounded(x):
    """As each token's groups of 128 are."""
    return Fp8Matrix.quantize(x[:, None]).dequantize(torch.float32)[:, 0]
