"""Ray runs only where it can reach nothing but loopback, and where it cannot outlive the test."""

from pathlib import Path

import pytest
from isolation import run_isolated

from launch.ray_actors import ranks_per_bundle


@pytest.mark.parametrize(
    "name", ["on_a_ray_cluster.py", pytest.param("on_a_ray_gpu.py", marks=pytest.mark.gpu)]
)
def test_a_real_cluster(name):
    # Ray's dashboard would otherwise look for cloud metadata addresses.
    run_isolated(Path(__file__).with_name(name))


@pytest.mark.parametrize(
    ("capacities", "ranks", "group_size", "size"),
    [([8, 8], 16, 4, 4), ([8, 8], 16, 16, 8), ([6, 2], 8, 4, 2), ([3, 1], 4, 2, 1), ([], 2, 2, 1)],
)
def test_a_group_stays_on_one_node_or_is_cut_as_little_as_fits(capacities, ranks, group_size, size):
    assert ranks_per_bundle(capacities, ranks, group_size) == size
