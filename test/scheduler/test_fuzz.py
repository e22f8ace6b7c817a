"""Random limits and random traffic, checked against what each request yields alone."""

import random
from typing import get_args

import pytest
from fake_device import Loop, expected_output, expected_scores
from msgspec.structs import replace

from scheduler.config import HostLimits, SchedulerConfig, WritePolicy
from scheduler.footprint import longest_request, token_pages
from scheduler.requests import LogprobQuery, RequestSpec

MASK = 5
CANVAS_LENGTH = 6
MAX_POOL = 64  # For the test of starvation, which runs many more steps.


def random_config(rng, page_size, pool):
    radix_cache, has_canvas = rng.random() < 0.8, rng.random() < 0.2
    draft_steps = 0 if has_canvas else rng.choice([0, 0, 1, 5])
    lookahead = rng.randint(0, 1) if draft_steps else 0
    return SchedulerConfig(
        max_running_requests=rng.randint(1, 8),
        chunk_size=rng.choice([1, 3, 16, 64]),
        page_size=page_size,
        context_length=pool,
        radix_cache=radix_cache,
        draft_steps=draft_steps,
        unread_tail=1 if draft_steps else 0,
        lookahead=lookahead,
        canvas_length=CANVAS_LENGTH if has_canvas else 0,
        mask_id=MASK,
        max_canvases=rng.randint(1, 3) if has_canvas else 0,
        snapshots=rng.choice([0, 0, 1, 3]) if radix_cache else 0,
    )


def random_windows(rng):
    """Layer tables: all of one window, or beside those of another or of none."""
    kinds = rng.sample([None, None, rng.randint(1, 4), rng.randint(5, 24)], k=rng.randint(0, 2))
    return tuple(one for one in [rng.randint(1, 12), *kinds] for _ in range(rng.randint(1, 3)))


def random_request(rng, config, request_id, stem):
    pool = config.context_length
    shared = rng.choice([len(stem), rng.randint(0, len(stem))])
    prompt = stem[: min(shared, pool - 3)] + rng.choices([1, 2], k=rng.randint(1, 2))
    room = pool - len(prompt)
    if config.max_canvases and rng.random() < 0.7:
        canvas = tuple(rng.choices([MASK, 1], k=min(room, CANVAS_LENGTH)))
        return RequestSpec(request_id, prompt, rng.randint(1, len(canvas)), canvas=canvas)
    most = rng.randint(1, rng.choice([room, min(room, 8)]))
    is_scored = len(prompt) > 1 and rng.random() < 0.2
    return RequestSpec(
        request_id,
        prompt,
        most,
        min_new_tokens=rng.choice([0, rng.randint(0, most)]),
        stop_token_ids=rng.choice([(), (0,), (0, 1, 2)]),
        logprobs=LogprobQuery(prompt_start=rng.randrange(1, len(prompt))) if is_scored else None,
    )


def random_call(rng, config, first_id, stem):
    """One request, a batch of several, or several choices for one prompt."""
    ids = range(first_id, first_id + rng.choice([1, 1, 1, 2, 6]))
    if rng.random() < 0.5:
        specs = [random_request(rng, config, request_id, stem) for request_id in ids]
    else:
        spec = random_request(rng, config, first_id, stem)
        specs = [spec.choice(index) for index in range(len(ids))]
    return [replace(spec, call_id=first_id) for spec in specs]


@pytest.mark.parametrize("seed", range(370))
def test_every_request_ends_with_its_own_tokens_and_every_page_comes_back(seed):
    rng, slides = random.Random(seed), 200 <= seed < 310
    has_host = seed >= 280
    # Windows and copies are slow to check.
    page_size = rng.choice([1, 2, 4] if slides or has_host else [1, 2, 4, 16])
    page_count = rng.randint(4, 24)
    pool = page_size * page_count
    config = random_config(rng, page_size, pool)
    if slides:  # Requests are then as long as the front end allows, which may exceed the pool.
        config = replace(config, table_windows=random_windows(rng), context_length=pool + 64)
        config = replace(config, context_length=longest_request(config, page_count))
    host = None
    if has_host:
        config = replace(config, radix_cache=True)
        pages = rng.choice([3, 2 * page_count, 8 * page_count])
        host = HostLimits(pages, rng.choice([1, 8, 8]), rng.choice(get_args(WritePolicy)))
    loop = Loop(config, page_count, overlap=rng.random() < 0.7, host=host)
    specs, aborted_after = [], {}
    stems = [rng.choices(range(1, 9), k=config.context_length) for _ in range(2 + 2 * has_host)]
    for _ in range(150):
        if rng.random() < 0.15:
            stem = rng.choice(stems)
            # A conversation's next turn reads the pages that its last answer left behind.
            if specs and rng.random() < 0.4:
                earlier = rng.choice(specs[-3:])
                stem = earlier.prompt_ids + expected_output(earlier, MASK)
            call = random_call(rng, config, len(specs), stem)
            if seed % 3 == 0:
                extras = {"priority": rng.randint(-1, 1), "salt": rng.choice([(), (1,)])}
                call = [replace(spec, **extras) for spec in call]
            specs += call
            loop.add(*call)
        if specs and rng.random() < 0.08:
            victim = rng.choice(specs[-6:]).id
            aborted_after.setdefault(victim, len(loop.outputs.get(victim, [])))
            loop.scheduler.abort(victim)
        if seed % 4 == 1 and rng.random() < 0.03:
            loop.scheduler.retract_all()
            loop.device.update_weights()
        loop.copy_steps = rng.choice([0, 2, 5]) if has_host else 0
        loop.step(speculates=seed % 2 == 0 or rng.random() < 0.5)
    loop.drain()

    for spec in specs:
        expected = expected_output(spec, MASK)[: aborted_after.get(spec.id)]
        assert spec.id in loop.finished or spec.id in aborted_after
        assert loop.outputs.get(spec.id, []) == expected
        if expected:
            assert loop.scores[spec.id] == expected_scores(spec)
    load = loop.scheduler.load()
    assert load.free_tokens + load.evictable_tokens == pool
    loop.scheduler.flush_cache()
    # The whole pool is usable again, with no page listed twice.
    if slides:
        cache = loop.scheduler._cache
        assert sorted(cache._pool._free) == list(range(1, page_count * config.kv_tables + 1))
        assert sorted(cache._tree._free) == list(range(1, token_pages(config, page_count) + 1))
        loop.serve(RequestSpec(-1, [9] * (config.context_length - 2), 2))
    else:
        loop.add(RequestSpec(-1, [9] * pool, 1))
        assert sorted(loop.step().admissions[0].pages) == list(range(1, page_count + 1))


@pytest.mark.parametrize("seed", range(45))
def test_the_oldest_call_starts_within_its_bound_while_small_calls_keep_coming(seed):
    rng, longest_answer = random.Random(seed), 8
    page_size = rng.choice([1, 2, 4])
    config = replace(random_config(rng, page_size, MAX_POOL), chunk_size=rng.choice([16, 64]))
    if seed >= 30:
        config = replace(config, table_windows=random_windows(rng))
    loop = Loop(config, MAX_POOL // page_size, overlap=rng.random() < 0.7)
    # The oldest prefill gets at least a quarter of the chunk: decodes and passers each leave half.
    prefill = 4 * MAX_POOL // config.chunk_size
    # It outlasts those that were running, then those that passed it, and is then prefilled.
    bound = 2 * (prefill + longest_answer + 2) + prefill
    calls, next_id, oldest, waited = [], 0, None, 0
    for _ in range(3 * bound):
        calls = [call for call in calls if any(spec.id not in loop.finished for spec in call)]
        while len(calls) < 12:
            stem = rng.choices(range(1, 9), k=MAX_POOL if rng.random() < 0.1 else 2)
            call = [
                replace(spec, max_new_tokens=min(spec.max_new_tokens, longest_answer))
                for spec in random_call(rng, config, next_id, stem)
            ]
            loop.add(*call)
            calls.append(call)
            next_id += len(call)
        first = calls[0][0]
        waited = waited + 1 if first is oldest else 0
        oldest = first
        assert first.id in loop.outputs or waited <= bound
        loop.step()
    assert 0 in loop.finished
