"""The GEMMs with 4-bit weights."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from gpus import L40S, substitute_gpu

from model_executor.kernels.four_bit_matrix import FourBitMatrix
from model_executor.kernels.interface import ExpertWeights
from model_executor.specs.experts import Routing

LAYOUTS = [("int4", 128, False), ("int4", 32, True), ("mxfp4", 32, False), ("nvfp4", 16, False)]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda one: f"{one[0]}-{one[1]}")
in_half = pytest.mark.parametrize("bench", [torch.bfloat16, torch.float16], indirect=True)


def weight(bench, layout, *shape):
    """Each group and row has its own size, so that a wrong scale shows."""
    matrix = FourBitMatrix.allocate(*layout, shape, bench.dtype, bench.device)
    matrix.codes.random_(-(2**31), 2**31)
    size = shape[-1] ** -0.5
    if matrix.encoding == "int4":
        matrix.scales.uniform_(0.1 * size, 0.4 * size)
    else:
        matrix.scales.random_(*((124, 129) if matrix.encoding == "mxfp4" else (0x20, 0x40)))
        matrix.factors.uniform_(0.3 * size, size)
    if matrix.zeros is not None:
        matrix.zeros.random_(16)
    return matrix


def check_dense(bench, layout, rows, outputs, inputs):
    matrix, x = weight(bench, layout, outputs, inputs), bench.random(rows, inputs + 16)[:, 16:]
    bias, out = bench.random(outputs), bench.unwritten(rows + 1, outputs)
    bench.triton.four_bit_linear(x, matrix, out[:rows], bias)
    bench.assert_close(out[:rows], bench.reference.four_bit_linear(x, matrix, bias=bias))
    assert out[rows].isnan().all()
    partials = bench.triton.four_bit_linear(x, matrix, partials=True).view(rows, -1, outputs)
    bench.assert_close(partials.sum(1), bench.reference.four_bit_linear(x, matrix))
    if outputs % 16 == 0:
        gated = bench.triton.four_bit_gated(x, matrix)
        bench.assert_close(gated, bench.reference.four_bit_gated(x, matrix))


def check_mixture(bench, layout, tokens, hidden, width):
    gate_up, down = (
        weight(bench, layout, 4, 2, width, hidden),
        weight(bench, layout, 4, hidden, width),
    )
    experts = ExpertWeights(1, gate_up, down, None)
    if layout[0] == "mxfp4":
        biases = bench.random(4, 2, width), bench.random(4, hidden)
        experts = ExpertWeights(1, gate_up, down, None, "swiglu_oai", None, 1.5, *biases)
    elif layout[0] == "nvfp4":
        experts = experts._replace(activation="gelu", gains=bench.random(4).float())
    x, logits = bench.random(tokens, hidden), torch.randn(tokens, 6, device=bench.device)
    is_real, routing = bench.ints(torch.arange(tokens) % 5 != 4), Routing(3, normalize=True)
    x[4::5], expected = torch.nan, bench.unwritten(tokens, hidden)
    bench.reference.mix_experts(x, logits, is_real, routing, experts, None, expected)
    bench.triton.mix_experts(x, logits, is_real, routing, experts, None, x)
    bench.assert_close(x, expected)


@each_layout
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 75, 96), (37, 80, 288)])
def test_a_gemm_matches_the_reference(bench, layout, rows, outputs, inputs):
    check_dense(bench, layout, rows, outputs, inputs)


@each_layout
@pytest.mark.parametrize("tokens", [2, 70])
def test_the_mixture_matches_the_reference(bench, layout, tokens):
    check_mixture(bench, layout, tokens, 72, 40)


@each_layout
def test_a_whole_matrix_unpacks_as_in_the_reference(bench, layout):
    from model_executor.kernels.triton.four_bit import unpack

    matrix = weight(bench, layout, 75, 160)
    bench.assert_close(unpack(matrix, bench.random(1)), matrix.dequantize(bench.dtype))


def test_split_inputs_sum_to_the_whole(bench32):
    from model_executor.kernels.triton.expert_tiles import Epilogue
    from model_executor.kernels.triton.four_bit import multiply
    from model_executor.kernels.triton.four_bit_tilings import UNIFORM

    matrix, x = weight(bench32, LAYOUTS[1], 64, 512), bench32.random(3, 512)
    partials = multiply(
        x, matrix, bench32.unwritten(3, 2, 64), UNIFORM._replace(splits=2), Epilogue()
    )
    bench32.assert_close(partials.sum(1), bench32.reference.four_bit_linear(x, matrix))


@pytest.mark.gpu
@in_half
@each_layout
@pytest.mark.parametrize("gpu", [None, L40S], ids=["own", "as_l40s"])
def test_every_tiling_matches_the_reference(bench, layout, gpu, monkeypatch):
    from model_executor.startup.dry_run import compile_dry_run

    if gpu:
        substitute_gpu(monkeypatch, gpu)

    def check():
        for rows in (1, 16, 30, 61, 125, 500, 1000, 4099)[:: 2 if gpu else 1]:
            check_dense(bench, layout, rows, 4112, 2048)
            check_mixture(bench, layout, rows, 736, 352)

    with patch.object(bench, "assert_close"), compile_dry_run(SimpleNamespace()):
        check()
    check()


@pytest.mark.gpu
@pytest.mark.parametrize("bench", [torch.bfloat16], indirect=True)
@each_layout
def test_a_head_gives_float32_logits_for_many_rows(bench, layout):
    matrix, x = weight(bench, layout, 32000, 512), bench.random(256, 512)
    logits = bench.triton.four_bit_linear(x, matrix, bench.unwritten(256, 32000).float())
    bench.assert_close(logits.to(bench.dtype), bench.reference.four_bit_linear(x, matrix))


def test_the_gluon_forms_compile_and_fit():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_four_bit.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sizes = re.findall(r"(\d+) bytes of shared memory\n.* has (\d+)", done.stdout)
    assert len(sizes) == 10 and all(int(used) <= int(most) for used, most in sizes)
    assert "Performance Loss" not in done.stdout  # Serialised products, or an ignored setmaxnreg.
