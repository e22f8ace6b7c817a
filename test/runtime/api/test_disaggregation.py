"""Prefill apart from decode. NIXL and the router run where they can reach only loopback."""

from pathlib import Path

import pytest
from in_process import config_for
from isolation import run_isolated

from runtime import Engine, StartupError


def test_a_prefill_and_a_decode_server_behind_the_real_router():
    run_isolated(Path(__file__).with_name("disaggregated.py"))


@pytest.mark.gpu
def test_two_servers_on_one_gpu_pass_pages():
    run_isolated(Path(__file__).with_name("disaggregated_gpu.py"))


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("qwen3_5", {}, "cannot move the state of .*qwen3_5.* it keeps recurrent state"),
        ("llama", {"enable_hierarchical_cache": True}, "not work with --enable-hierarchical-cache"),
        ("llama", {"disaggregation_transfer_backend": "mooncake"}, "invalid choice: 'mooncake'"),
    ],
)
def test_what_cannot_be_disaggregated_is_refused_by_name(tiny, family, flags, cause):
    with pytest.raises(StartupError, match=cause):
        config_for(tiny(family).path, disaggregation_mode="decode", **flags)


def test_an_engine_is_refused(tiny):
    with pytest.raises(StartupError, match="--disaggregation-mode needs a server"):
        Engine(tiny("llama").path, disaggregation_mode="prefill")
