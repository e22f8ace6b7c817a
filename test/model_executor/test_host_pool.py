"""Copies between the device's pools and the host's, in several rounds and scattered slots."""

import random

import pytest
import torch

from model_executor.state.host_pool import HostPool
from scheduler.step_plan import Copies, CopyBatch, Pool, StepPlan

PAGES = 40


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sizes", [(4096, 1024, 4096), (3, 6)])
def test_pages_return_to_other_places_in_order_with_the_steps_around_them(device, sizes):
    pool = torch.zeros(PAGES * sum(sizes), dtype=torch.int16, device=device)
    pieces = [one.view(PAGES, -1) for one in pool.split([PAGES * size for size in sizes])]
    three_pages = 3 * 2 * sum(sizes) + 1
    host = HostPool({Pool.PAGES: [pieces]}, {Pool.PAGES: 24}, three_pages, torch.device(device))
    rng = random.Random(0)
    sources, slots, targets = (rng.sample(range(count), 20) for count in (PAGES, 24, PAGES))
    contents = torch.randint_like(pool, 1, 2**15)
    if device == "cuda":
        torch.cuda._sleep(10**8)  # A copy that did not wait for this stream would now read zeros.
    pool.copy_(contents)

    store, load = Copies(Pool.PAGES, sources, slots), Copies(Pool.PAGES, targets, slots)
    host.run(StepPlan(copies=CopyBatch(1, [store], []), awaited_batch=1))
    pool.zero_()
    host.run(StepPlan(copies=CopyBatch(2, [], [load])))
    host.run(StepPlan(awaited_batch=2))
    assert host.finished_batch() == 2
    assert pool.count_nonzero() == 20 * sum(sizes)
    for piece, own in zip(pieces, contents.split([one.numel() for one in pieces]), strict=True):
        assert torch.equal(piece[targets], own.view(PAGES, -1)[sources])
