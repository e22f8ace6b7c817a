"""`test_disaggregation.py` runs this in namespaces of its own: two servers that share a GPU."""

import os

import pytest
from isolation import raise_loopback
from oracle import assert_matches, random_prompts
from server_pairs import become_clean, post_both, start_side, with_logprobs


@pytest.fixture(scope="module", autouse=True)
def loopback():
    raise_loopback()
    os.environ |= {"UCX_TLS": "tcp,cuda_copy,cuda_ipc", "UCX_NET_DEVICES": "lo"}


@pytest.mark.parametrize(
    ("family", "more"), [("llama", "--tp 2 --gpu-ids 0,0"), ("deepseek_v3", "")]
)
def test_pages_from_another_process_match_transformers(tiny, family, more):
    flags = "--device cuda --dtype float32 --skip-tokenizer-init --max-total-tokens 1024 "
    flags += "--cuda-graph-bs 4 --cuda-graph-bs-prefill 32 --chunked-prefill-size 64"
    path, prompts = tiny(family).path, random_prompts(150, 3, 70, 33)
    with (
        start_side("prefill", path, *flags.split(), *more.split()) as prefill,
        start_side("decode", path, *flags.split()) as decode,
    ):
        _, answer = post_both(prefill.ready(), decode.ready(), with_logprobs(prompts, 12))
        status, results = answer.result()
        assert status == 200, results
        become_clean(prefill, decode)
    assert_matches(tiny(family).model, prompts, results)
