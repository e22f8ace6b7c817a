import logging

import pytest
import torch
from in_process import config_for

from distributed.collectives import ProcessGroups, RankSet
from model_executor.kernels.reference.suite import REFERENCE_KERNELS
from model_executor.startup.fused_all_reduce import with_fused_all_reduce


@pytest.mark.parametrize("family", ["gemma4_moe", "inkling", "deepseek_v4"])
def test_a_model_that_cannot_use_the_kernel_does_not_claim_it(tiny, caplog, family):
    config, pair = config_for(tiny(family).path, tp_size=2), RankSet(0, 2)
    groups = ProcessGroups(pair, pair, pair)
    with caplog.at_level(logging.INFO, "model_executor"):
        chosen = with_fused_all_reduce(config, groups, torch.device("cuda"), REFERENCE_KERNELS)
    assert chosen.fused_all_reduce is None and "NCCL alone: this model" in caplog.text


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_plain_model_can_use_it(tiny, family):
    layers = config_for(tiny(family).path).target.spec.layers
    assert all(layer.adds_a_sum_to_the_residual for layer in layers)
