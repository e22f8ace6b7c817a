"""Request logs, traces and CORS."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from oracle import greedy, within_seconds
from server_process import Client, Server, events

from runtime import StartupError
from runtime.errors import RequestError
from runtime.flags.parser import parse_flags
from runtime.frontend import call_record
from runtime.frontend.call_record import CallRecord, Recorder
from runtime.frontend.generation import Finish, Generation, Job
from runtime.frontend.request_log import RequestLog

KEY, ADMIN_KEY = "user-key", "user-key-of-admin"
ORIGIN = "https://chat.example.com"
AWKWARD = 'a\nb\r\x1b[2J\x00\x7f\x85\u2028\u202e "日本" %s'


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def collector():
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    collector.address = f"127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    yield collector
    listener.stop(None)


@pytest.fixture(scope="module")
def server(talker, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed") / "logs"
    flags = ["--device", "cpu", "--api-key", KEY, "--admin-api-key", ADMIN_KEY]
    flags += ["--log-requests", "--log-requests-format", "json"]
    flags += ["--log-requests-target", "stdout", folder, "--allowed-origins", f"{ORIGIN}/"]
    flags += ["--enable-trace", "--otlp-traces-endpoint", collector.address]
    with Server(talker.path, *flags) as server:
        server.key, server.folder = KEY, folder
        yield server.ready()


def logged(server, request_id):
    def matching():
        [file] = server.folder.iterdir()
        lines = file.read_text().splitlines()
        return [line for line in lines if json.loads(line)["request_id"] == request_id]

    within_seconds(60, matching)
    [line] = matching()
    assert line.isprintable() and line in server.log.splitlines()
    return json.loads(line)


def test_a_prompt_stays_one_line_of_text_and_shows_no_key(server, talker):
    text = f"{AWKWARD} {KEY} {ADMIN_KEY}"
    body = {"text": text, "sampling_params": greedy(3), "rid": "r\n1", "stream": True}
    with server.open(f"/generate?key={KEY}", body, {"x-request-id": "one"}) as response:
        assert response.headers["x-request-id"] == "one" and [*events(response)]
    line = logged(server, "one")
    assert line["prompts"] == [f"{AWKWARD} [key] [key]"] and line["rid"] == "r\n1"
    assert (line["route"], line["status"], line["finish"]) == ("/generate", 200, {"length": 1})
    counts = line["prompt_tokens"], line["completion_tokens"]
    assert counts == (len(talker.tokenizer.encode(text)), 3)
    assert line["prefill_seconds"] > 0 < line["decode_seconds"] < line["seconds"]
    assert "日本" in server.log and KEY not in server.log


def test_refused_and_abandoned_calls_are_logged_but_probes_are_not(server):
    server.health()
    with Client(server.url, "wrong-key").open("/generate", {}) as response:
        assert logged(server, response.headers["x-request-id"])["status"] == 401
    with server.open("/v1/completions", {"prompt": "a", "top_p": 2}) as response:
        assert logged(server, response.headers["x-request-id"])["error_param"] == "top_p"
    body = {"input_ids": [[1]] * 500, "sampling_params": greedy(1000), "stream": True}
    server.open("/generate", body, {"x-request-id": "left"}).close()
    assert logged(server, "left")["finish"] == {"abort": 500}
    assert "wrong-key" not in server.log and "/health" not in server.log


@pytest.mark.parametrize(("level", "shown"), [(0, 0), (1, 0), (2, 1025), (3, 5001)])
def test_the_level_decides_how_much_text_is_logged(tmp_path, level, shown):
    words = ["--log-requests-level", str(level), "--log-requests-target", str(tmp_path)]
    log, job = RequestLog(parse_flags(words), lambda: None), Job()
    sampling = dict.fromkeys(("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed"))
    request = SimpleNamespace(rid="r", prompt_ids=[7] * 5000, choices=1, **sampling)
    Generation(job, 0, SimpleNamespace(group=0), request, None).end(Finish("abort"))
    error = RequestError("quotes 7", "text")
    log.write(CallRecord("id", "POST", "/generate", {}, 400, job, error, 0.0, 0.0, 1.0))
    log.close()
    [line] = next(tmp_path.iterdir()).read_text().splitlines()
    assert line.startswith('time="1970-01-01T00:00:00.000+00:00" request_id="id" method="POST"')
    assert line.count("7") - 1 == shown
    assert ("sampling=" in line) == (level > 0)


def test_a_target_that_cannot_be_written_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="--log-requests-target"):
        RequestLog(parse_flags(["--log-requests-target", f"{tmp_path}/file"]), lambda: None)


def test_a_blocked_sink_neither_blocks_calls_nor_collects_them_all(monkeypatch):
    monkeypatch.setattr(call_record, "MAX_BACKLOG", 3)
    opened, written = threading.Event(), []
    sink = SimpleNamespace(write=lambda one: opened.wait() and written.append(one), close=list)
    recorder = Recorder([sink])
    for number in range(10):
        recorder.add(number)
    opened.set()
    recorder.close()
    assert written[:3] == [0, 1, 2] and len(written) <= 4


def test_a_calls_stages_are_traced_under_its_traceparent(server, collector):
    trace_id, parent_id = "ab" * 16, "cd" * 8
    body = {"prompt": [1, 2], "max_tokens": 3, "ignore_eos": True}
    server.open("/v1/completions", body, {"traceparent": f"00-{trace_id}-{parent_id}-01"}).close()

    def spans():
        return [span for span in collector.spans if span.trace_id.hex() == trace_id]

    within_seconds(60, lambda: len(spans()) == 4)
    *stages, call = spans()
    assert (call.name, call.parent_span_id.hex()) == ("POST /v1/completions", parent_id)
    assert [stage.name for stage in stages] == ["queue", "prefill", "decode"]
    assert {stage.parent_span_id for stage in stages} == {call.span_id}
    times = [t for one in stages for t in (one.start_time_unix_nano, one.end_time_unix_nano)]
    times = [call.start_time_unix_nano, *times, call.end_time_unix_nano]
    assert times == sorted(times)
    counts = {one.key: one.value.int_value for one in call.attributes}
    assert (counts["gen_ai.usage.input_tokens"], counts["gen_ai.usage.output_tokens"]) == (2, 3)


@pytest.mark.parametrize(("origin", "status"), [(ORIGIN, 204), (f"{ORIGIN}.other.example", 403)])
def test_only_an_allowed_origin_may_read_answers(server, origin, status):
    asks = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    keyless, body = Client(server.url), {"prompt": [1], "max_tokens": 1, "stream": True}
    responses = [
        keyless.open("/v1/completions", headers=asks, method="OPTIONS"),
        keyless.open("/v1/completions", body, asks),
        server.open("/v1/completions", body, {"Origin": origin}),
    ]
    assert [response.status for response in responses] == [status, 401, 200]
    allowed = {response.headers["Access-Control-Allow-Origin"] for response in responses}
    assert allowed == {ORIGIN if status == 204 else None}
