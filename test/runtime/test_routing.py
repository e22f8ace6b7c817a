from collections import Counter

from runtime.routing import Router


def test_unrelated_prompts_spread_evenly():
    router = Router([100] * 4, 4, remember=True)
    assert Counter(router.assign([index] * 9) for index in range(40)) == dict.fromkeys(range(4), 10)


def test_a_shared_prefix_attracts_requests_until_its_group_is_much_busier():
    router = Router([100] * 2, 4, remember=True)
    groups = [router.assign([1] * 8 + [index]) for index in range(100)]
    assert groups[:5] == [0, 0, 0, 0, 1]
    assert Counter(groups) == {0: 50, 1: 50}


def test_it_remembers_no_more_than_a_group_can_hold():
    router = Router([2, 2], 4, remember=True)
    for prompt, group in (([1] * 8, 1), ([2] * 8, 1), ([3] * 4, 0)):
        router.release(router.assign(prompt, pinned=group), len(prompt))
    assert router.assign([1] * 8) == 0
    assert router.assign([2] * 8) == 1
