import asyncio
import json
import signal
import subprocess
import sys

import psutil
import pytest
from aiohttp import web
from oracle import within_seconds

from benchmark.clients import Job, Result, run_clients
from benchmark.prompts import poisson_arrivals
from benchmark.serving import Target
from benchmark.settings import BenchmarkError, Load, Settings
from benchmark.streaming import Outcome
from benchmark.summary import summarize

ONE_AT_A_TIME = Load(concurrency=1)


def measure(mock, load=ONE_AT_A_TIME, **settings):
    defaults = {"requests": 1, "prompt_tokens": 5, "processes": 1}
    return Target(mock.url, Settings(**defaults | settings)).measure(load)


def command(mock, folder, *flags):
    common = ["--url", mock.url + "/v1/", "--output", folder / "report.json", "--warm-up", 0]
    return [sys.executable, "-m", "benchmark.serving", *map(str, [*common, *flags])]


def test_latencies_are_the_servers_delays(mock):
    role = mock.chunk(0, delta={"role": "assistant", "content": ""})
    first, five_more = mock.chunk(1, delta={}), mock.chunk(6, "length", delta={})
    usage_only = five_more | {"choices": []}
    mock.answer = mock.stream(role, 0.3, first, 0.5, five_more, 0.1, usage_only, b"data: [DONE]\n")
    summary = measure(mock, Load(concurrency=3), requests=3, chat=True)
    assert (summary.completed, summary.prompt_tokens, summary.output_tokens) == (3, 15, 18)
    assert 300 <= summary.first_token_ms.p50 < 800
    # A first chunk that is read late shortens the gap after it, so only their sum has a floor.
    assert summary.first_token_ms.p50 + 5 * summary.inter_token_ms.p99 >= 800
    assert 0 < summary.inter_token_ms.p50 < 400
    assert 900 <= summary.end_to_end_ms.p50 <= summary.seconds * 1000 < 10_000
    assert summary.output_tokens_per_s == 18 / summary.seconds


def test_percentiles_weigh_tokens_and_goodput_needs_every_goal():
    outcomes = [
        Outcome(0, 5, [1, 5], [1, 4], output_tokens=5),  # Within the goal.
        Outcome(0, 4, [3, 4], [1, 1], output_tokens=2),  # A late first token.
        Outcome(0, 10, [1, 7], [1, 1], output_tokens=2),  # A slow second one.
    ]
    goal = Settings(goal_first_token_ms=2000, goal_inter_token_ms=2000)
    summary = summarize([Result(outcomes, cpu_seconds=1)], goal)
    assert (summary.requests_per_s, summary.goodput_per_s) == (0.3, 0.1)
    assert (summary.first_token_ms.p50, summary.end_to_end_ms.p50) == (1000, 5000)
    assert (summary.inter_token_ms.p50, summary.inter_token_ms.p90) == (1000, 3500)


def test_a_server_without_running_usage_is_counted_by_its_total_or_else_by_chunks(mock):
    word, split = mock.chunk(None, text="a"), b'data:{"choices":[{"text":"b"}]}\r\n\r\n'
    start = [b": comment\n\n", word, split[:12], 0.05, split[12:]]
    answers = iter(mock.stream(*start, mock.chunk(total, "stop")) for total in (7, None))
    mock.answer = lambda *call: next(answers)(*call)
    summary = measure(mock, requests=2)
    assert (summary.output_tokens, summary.requests_without_usage) == (7 + 2, 1)


def test_failures_are_counted_by_cause(mock):
    async def refuse(*_):
        return web.Response(status=503, text="busy")

    async def hang_up(request, body):
        response = await mock.stream(mock.chunk(1))(request, body)
        request.transport.close()
        return response

    answers = [
        mock.stream(mock.chunk(1), 600.0),
        refuse,
        refuse,
        hang_up,
        mock.stream(mock.chunk(1), b"data: [DONE]\n\n"),
        mock.stream(mock.chunk(1, "abort")),
        mock.stream(mock.chunk(1), {"error": {"message": "rank 1 died"}}),
        mock.stream(b"data: {\xff\n\n"),
        mock.stream(mock.chunk(3, "length")),
    ]
    mock.answer = lambda *call: answers.pop(0)(*call)
    summary = measure(mock, Load(concurrency=9), requests=9, timeout=2)
    counts = {cause: failures.count for cause, failures in summary.failures.items()}
    assert counts == {"timeout": 1, "HTTP 503": 2, "cut short": 3, "error event": 1, "bad event": 1}
    assert "rank 1 died" in summary.failures["error event"].example
    assert (summary.completed, summary.output_tokens) == (1, 3)


def test_concurrency_holds_across_processes_and_each_prompt_goes_once(mock):
    async def answer_once_full(*call):
        while mock.most_in_flight < 5:
            await asyncio.sleep(0.01)
        return await finish(*call)

    finish = mock.stream(0.02, mock.chunk(1, "length"))
    mock.answer = answer_once_full
    summary = measure(mock, Load(concurrency=5), requests=40, processes=3, timeout=30)
    assert mock.most_in_flight == 5 and summary.completed == len(mock.bodies) == 40
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == 40


def test_poisson_arrivals_keep_their_schedule_without_waiting_for_answers(mock):
    async def answer_after_the_last(*call):
        while len(mock.bodies) < 20:
            await asyncio.sleep(0.01)
        return await finish(*call)

    finish, mock.answer = mock.answer, answer_after_the_last
    summary = measure(mock, Load(rate=40.0), requests=20, processes=2, timeout=30)
    assert summary.completed == mock.most_in_flight == 20
    assert summary.seconds >= poisson_arrivals(40, 20, seed=0)[-1]


def test_latency_counts_from_the_scheduled_arrival_when_the_client_is_late(mock):
    job = Job(mock.url + "/v1/completions", [{}], timeout=30, arrivals=[-100.0])
    assert summarize(run_clients(job, 1), Settings()).first_token_ms.p50 >= 100_000


def test_the_command_sends_what_was_asked_and_reports_it(mock, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    flags = ["--concurrency", 1, "--temperature", 0.5, "--output-tokens", 9, "--prompt-tokens", 7]
    flags += ["--extra-body", '{"top_p": 0.9, "stream_options": null}']
    printed = subprocess.check_output(command(mock, tmp_path, *flags), text=True)
    report = (tmp_path / "report.json").read_text()
    summary, body = json.loads(report)["summary"], mock.bodies[0]
    assert summary["completed"] == 4 and f"{summary['first_token_ms']['p99']:,.1f}" in printed
    assert mock.keys == {"Bearer secret"} and "secret" not in report + printed
    assert len(body.pop("prompt")) == 7
    sampling = {"max_tokens": 9, "temperature": 0.5, "top_p": 0.9, "ignore_eos": True}
    assert body == {"model": "mock", "stream": True, **sampling}


def test_the_command_fails_when_every_request_does_and_shows_the_cause_as_text(mock, tmp_path):
    async def refuse(*_):
        return web.Response(status=400, text="[/red] is \x1b[2Jwrong")

    mock.answer = refuse
    run = subprocess.run(
        command(mock, tmp_path, "--concurrency", 1), capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (1, "error: every request failed\n")
    assert "4 failed (HTTP 400): [/red] is  [2Jwrong" in run.stdout


def test_a_wrong_url_or_file_is_named(mock, tmp_path):
    with pytest.raises(BenchmarkError, match="/elsewhere/v1/models answered HTTP 404"):
        Target(mock.url + "/elsewhere", Settings())
    with pytest.raises(BenchmarkError, match="expected a URL"):
        Target(mock.url.removeprefix("http://"), Settings())
    with pytest.raises(BenchmarkError, match=r"No such file .*absent"):
        Target(mock.url, Settings(prompts=str(tmp_path / "absent"))).warm_up()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_command_leaves_no_client_and_no_traceback(mock, tmp_path, ending):
    mock.answer = mock.stream(600.0)
    with psutil.Popen(command(mock, tmp_path, "--concurrency", 2), stderr=subprocess.PIPE) as run:
        within_seconds(60, lambda: mock.in_flight == 2)
        assert len(run.children()) == 2
        run.send_signal(ending)
        _, errors = run.communicate(timeout=60)  # The clients hold this pipe open too.
    assert run.returncode != 0 and b"Traceback" not in errors
