"""A real model under the plans that sharing makes. test/scheduler checks the policy itself."""

from oracle import assert_matches, generate, random_prompts

from runtime import Engine

FLAGS = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "log_level": "warning"}


def test_calls_that_displace_and_pass_each_other_match_transformers(tiny):
    inkling = tiny("inkling")  # It has slot state, which must follow a request to its new index.
    flags = FLAGS | {"max_running_requests": 4, "chunked_prefill_size": 8, "page_size": 4}
    first, *later = random_prompts(9, 120, 30, 5)
    with Engine(inkling.path, **flags) as engine:
        batch, latest = generate(engine, [first] * 4, 150, stream=True), {}
        while len(latest) < 4:  # Until the batch holds every request index.
            chunk = next(batch)
            latest[chunk["index"]] = chunk
        streams = [generate(engine, prompt, 4, stream=True) for prompt in later]
        results = [list(stream)[-1] for stream in streams]
        latest |= {chunk["index"]: chunk for chunk in batch}
    assert any(chunk["meta_info"]["num_retractions"] for chunk in latest.values())
    assert_matches(inkling.model, [first] * 4 + later, [*latest.values(), *results])


def test_a_priority_overtakes_and_preempts_and_answers_still_match_transformers(tiny):
    inkling, prompts = tiny("inkling"), random_prompts(9, 12, 7)
    flags = {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}
    with Engine(inkling.path, max_running_requests=1, **FLAGS, **flags) as engine:
        running = generate(engine, prompts[0], 200, stream=True)
        next(running)
        waiting = generate(engine, prompts[1], 2, stream=True)
        urgent = generate(engine, prompts[2], 2, priority=-1)
        results = [list(running)[-1], list(waiting)[-1], urgent]
    assert [result["meta_info"]["num_retractions"] for result in results] == [1, 0, 0]
    assert_matches(inkling.model, prompts, results)
