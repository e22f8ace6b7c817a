import random

import pytest

from distributed.topology import Topology
from graph_runner import DecodeCudaGraphRunner, get_batch_sizes_to_capture


def sizes(buckets, group, gathered, width, limit):
    return get_batch_sizes_to_capture(
        buckets,
        attn_tp_size=group,
        gathered_buffer_required=gathered,
        rows_per_request=width,
        max_running_requests=limit,
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([1, 2, 3, 4, 8], 16, False, 1, 64), [1, 2, 3, 4, 8]),
        (([1, 2, 3, 4, 8], 16, True, 1, 64), [16]),
        (([1, 2, 4, 8, 12, 16], 8, True, 4, 64), [2, 4, 8, 12, 16]),
        (([1, 2, 4, 8, 12, 16], 4, True, 1, 9), [4, 8, 12]),
        (([10, 4, 4], 4, True, 1, 64), [4, 12]),
        (([32], 8, True, 1, 5), [8]),
    ],
)
def test_unaligned_buckets_are_rounded_up(arguments, expected):
    assert sizes(*arguments) == expected


def test_every_requested_size_gets_the_smallest_aligned_bucket_that_holds_it():
    rng = random.Random(0)
    for _ in range(2000):
        buckets = rng.choices(range(1, 70), k=rng.randint(1, 6))
        group, width, limit = rng.randint(1, 16), rng.randint(1, 6), rng.randint(1, 64)
        aligned = [size for size in range(1, 100) if size * width % group == 0]
        expected = {min(size for size in aligned if size >= min(b, limit)) for b in buckets}
        assert sizes(buckets, group, True, width, limit) == sorted(expected)


@pytest.mark.parametrize("buckets", [[], [0], [4, -1]])
def test_buckets_must_be_positive(buckets):
    with pytest.raises(ValueError, match="positive"):
        sizes(buckets, 1, False, 1, 8)


@pytest.mark.parametrize(
    ("topology", "has_experts", "is_draft", "expected"),
    [
        (Topology(4, 1), True, False, (False, False)),
        (Topology(4, 1, replicate_dense_mlp=True), False, False, (False, True)),
        (Topology(4, 2), False, False, (True, True)),
        (Topology(4, 4), True, False, (True, False)),
        (Topology(4, 2, replicate_dense_mlp=True), False, False, (False, True)),
        (Topology(4, 2, replicate_dense_mlp=True), True, False, (True, True)),
        (Topology(4, 2), False, True, (False, False)),
        (Topology(4, 2), True, True, (True, True)),
    ],
)
def test_each_runner_owns_its_gather_facts(topology, has_experts, is_draft, expected):
    facts = DecodeCudaGraphRunner.decode_graph_gather_requirements
    assert facts(topology, has_experts=has_experts, is_draft=is_draft) == expected
