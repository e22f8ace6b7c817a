import random
from itertools import combinations

import pytest

from graph_runner.fitting import Traffic, fit_buckets, padded_rows


def covers(runners, buckets):
    return all(
        size <= -(-max(buckets) // step) * step for sizes, _, step in runners for size in sizes
    )


def test_padding_is_counted_in_rows_after_each_runners_own_rounding():
    runners = [Traffic({1: 10, 3: 1}, 3, 2), Traffic({1: 10, 2: 5}, 1, 1)]
    assert padded_rows(runners, [1, 3]) == (10 + 1) * 3 + 5


@pytest.mark.parametrize("seed", range(60))
def test_fitted_buckets_pad_no_more_than_any_other_list(seed):
    rng = random.Random(seed)
    runners = [
        Traffic(
            {size: rng.randint(1, 50) for size in rng.sample(range(1, 15), rng.randint(1, 7))},
            rng.randint(1, 4),
            rng.choice([1, 1, 2, 3, 4]),
        )
        for _ in range(rng.randint(1, 3))
    ]
    most = rng.randint(1, 4)
    lists = (other for count in range(1, most + 1) for other in combinations(range(1, 17), count))
    best = min(padded_rows(runners, other) for other in lists if covers(runners, other))
    fitted = fit_buckets(runners, most)
    assert len(fitted) <= most and covers(runners, fitted)
    assert padded_rows(runners, fitted) == best
