import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from oracle import greedy, is_clean, random_prompts, within_seconds

from runtime import Engine, RequestError, StartupError

pytestmark = pytest.mark.no_forks

FLAGS = {"device": "cpu", "skip_tokenizer_init": True, "log_level": "warning"}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny("llama").path, **FLAGS) as engine:
        yield engine


def test_threads_can_share_an_engine(engine):
    prompts = random_prompts(3, 20, 7, 11)

    def ids(prompt):
        return engine.generate(input_ids=prompt, sampling_params=greedy(6))["output_ids"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ids, prompts)) == list(map(ids, prompts))


def test_a_stream_ends_with_the_whole_answer(engine):
    request = {"input_ids": [1, 2], "sampling_params": greedy(5)}
    assert (
        list(engine.generate(**request, stream=True))[-1]["output_ids"]
        == engine.generate(**request)["output_ids"]
    )


def test_a_short_call_does_not_wait_for_an_earlier_batch(engine):
    short = {"input_ids": [1, 2, 3, 4, 5], "sampling_params": greedy(5)}
    alone = engine.generate(**short)["output_ids"]
    batch = engine.generate(input_ids=[[1]] * 1024, sampling_params=greedy(200), stream=True)
    next(batch)
    assert engine.generate(**short)["output_ids"] == alone
    # Had each prompt been taken for a call of its own, all would have started before the short one.
    (state,) = engine.server_info()["internal_states"]
    batch.close()
    assert state["num_waiting_reqs"] >= 256
    within_seconds(20, lambda: is_clean(engine.server_info()))


def test_closing_a_stream_aborts_it(engine):
    stream = engine.generate(input_ids=[[1]] * 4000, sampling_params=greedy(250), stream=True)
    next(stream)
    stream.close()
    within_seconds(20, lambda: is_clean(engine.server_info()))


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_raises_before_any_output(engine, stream):
    with pytest.raises(RequestError, match="outside the vocabulary") as refusal:
        engine.generate(input_ids=[999], stream=stream)
    assert (refusal.value.param, refusal.value.status) == ("input_ids", 400)
    with pytest.raises(RequestError, match="--skip-tokenizer-init"):
        engine.generate("text", stream=stream)


def test_shutdown_fails_a_call_in_progress(tiny):
    with ThreadPoolExecutor(1) as pool:
        with Engine(tiny("llama").path, **FLAGS) as engine:
            call = pool.submit(engine.generate, input_ids=[[1]] * 4000, sampling_params=greedy(250))
            within_seconds(60, lambda: not is_clean(engine.server_info()))
        with pytest.raises(RequestError, match="stopped"):
            call.result()
    with pytest.raises(RequestError, match="shut down"):
        engine.server_info()


def test_dropping_an_engine_ends_its_ranks(tiny):
    others = set(psutil.Process().children())
    engine = Engine(tiny("llama").path, **FLAGS)
    (rank,) = set(psutil.Process().children()) - others
    del engine
    within_seconds(60, lambda: not rank.is_running())


def test_a_temporary_folder_too_long_for_sockets_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("x" * 80)))
    with pytest.raises(StartupError, match="TMPDIR"):
        Engine(tiny("llama").path, **FLAGS)


def test_an_unknown_keyword_is_refused(tiny):
    with pytest.raises(StartupError, match="tp_sise"):
        Engine(tiny("llama").path, tp_sise=2)
