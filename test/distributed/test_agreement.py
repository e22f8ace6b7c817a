import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from distributed.agreement import Agreement, StepNeed, StepShape, decide_step
from distributed.transport import wait_for_any


def needs(*rows, prefilling=()):
    return [StepNeed(count, uniform=group not in prefilling) for group, count in enumerate(rows)]


@pytest.mark.parametrize(
    ("wanted", "replay", "padded"),
    [
        (needs(3, 0, 1, 0), True, (4, 4, 4, 4)),
        (needs(5, 0, 3, 1), False, (6, 6, 6, 6)),
        (needs(15, 0, 1, 0), False, (16, 2, 2, 2)),
        (needs(3, 0, 1, 0, prefilling=[2]), False, (4, 4, 4, 4)),
    ],
)
def test_all_groups_replay_or_gather_whichever_way_moves_less(wanted, replay, padded):
    shape = decide_step(wanted, capture_bs=[2, 4], align=2)
    assert shape == StepShape(replay, tuple(need.rows for need in wanted), padded)


def test_leaders_see_the_same_records_and_a_busy_one_wakes_the_idle(tmp_path):
    rng, groups, steps = random.Random(0), 3, 300
    script = [[rng.choice([0, 0, 5, 9]) for _ in range(groups)] for _ in range(steps)]
    script = [needs(*rows) for rows in script if any(rows)]
    addresses = [f"ipc://{tmp_path}/{group}" for group in range(groups)]

    def lead(group):
        agreement, seen = Agreement(group, addresses), []
        for step in script:
            if not step[group].rows and not agreement.peer_is_waiting():
                wait_for_any(agreement.inbox)
            seen.append(agreement.exchange(step[group]))
        return agreement, seen  # Its sockets stay open for the slower leaders.

    with ThreadPoolExecutor(groups) as pool:
        assert [seen for _, seen in pool.map(lead, range(groups))] == [script] * groups
