import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from model_executor.attention.kv_chunks import PlacedChunk, plan_kv_chunks
from scheduler.step_plan import PrefillChunk

SCALE = 0.1


class Prefill:
    """Requests of (cached tokens, new tokens), between some rows and heads that are not theirs."""

    def __init__(self, bench, requests, heads, nope=128, rope=64, value=128):
        self.bench, self.nope = bench, nope
        *firsts, end = accumulate((new for _, new in requests), initial=3)
        self.chunks = [
            PlacedChunk(PrefillChunk(index, cached, [0] * new, True), first)
            for index, ((cached, new), first) in enumerate(zip(requests, firsts, strict=True))
        ]
        keys = len(requests), max(map(sum, requests))
        self.expanded = bench.random(*keys, heads, nope + value)
        self.key_rope = bench.random(*keys, rope)
        self.query = bench.random(end + 2, heads + 4, nope + rope)[:, 4:]
        self.shape = end + 2, heads + 4, value

    def attend(self, kernels, max_keys):
        out, log_sum = self.bench.unwritten(*self.shape), self.bench.unwritten(*self.shape[:2])
        results = out[:, 4:], log_sum.float()[:, 4:]
        for plan in plan_kv_chunks(self.chunks, max_keys):
            keys = tuple(map(self.bench.ints, plan.keys()))
            assert len(keys[0]) == plan.key_count <= max_keys
            tiles = self.bench.ints(plan.longest_tiles_first()).view(-1, 6)
            kernels.attend_expanded(
                self.query, self.expanded[keys], self.key_rope[keys], tiles, *results, SCALE
            )
        return out

    def expected(self):
        out = self.bench.unwritten(*self.shape).float()
        for chunk, first in self.chunks:
            own, new = (chunk.request_index, slice(chunk.end)), len(chunk.token_ids)
            keys, values = self.expanded[own].tensor_split([self.nope], dim=-1)
            keys = torch.cat([keys, self.key_rope[own][:, None].expand(-1, keys.shape[1], -1)], -1)
            visible = out.new_ones(new, chunk.end).tril(chunk.start).bool()
            operands = self.query[first : first + new], keys, values
            attended = scaled_dot_product_attention(
                *(operand.float().transpose(0, 1) for operand in operands), visible, scale=SCALE
            )
            out[first : first + new, 4:] = attended.transpose(0, 1)
        return out


@pytest.mark.parametrize("dims", [(128, 64, 128), (16, 8, 24)])
@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_prefill_in_kv_chunks_equals_attention_over_the_whole_prefix(bench, kernels, dims):
    prefill = Prefill(bench, [(0, 140), (250, 20), (3, 1)], 2, *dims)
    bench.assert_close(prefill.attend(getattr(bench, kernels), 128), prefill.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("max_keys", [384, 8192])
def test_a_ragged_prefill_with_many_more_tiles_than_multiprocessors(bench, max_keys):
    requests = [(0, 1), (0, 1100), (777, 450), (1000, 65), (0, 64), (128, 128), (127, 2)]
    prefill = Prefill(bench, requests, heads=22)
    bench.assert_close(prefill.attend(bench.triton, max_keys), prefill.expected())


@pytest.mark.gpu
def test_scores_far_above_the_earlier_ones_rescale_the_sum(bench):
    prefill = Prefill(bench, [(900, 200)], heads=2)
    prefill.key_rope[:, 50::150] *= 12
    bench.assert_close(prefill.attend(bench.triton, 8192), prefill.expected())


def test_a_request_that_overflowed_does_not_affect_its_neighbours(bench):
    prefill = Prefill(bench, [(0, 5), (0, 5), (0, 5)], heads=2)
    prefill.expanded[1] = prefill.key_rope[1] = prefill.query[8:13] = torch.nan
    actual, expected = prefill.attend(bench.triton, 1024), prefill.expected()
    actual[8:13] = expected[8:13] = 0
    bench.assert_close(actual, expected)


def test_the_hopper_kernel_compiles_without_spills_or_serialised_products():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_latent_prefill.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert " 0 bytes spill stores" in result.stdout
    assert "Performance Loss" not in result.stdout
