"""`--enable-trace`: a span for each call, with its requests' stages inside, sent over OTLP."""

import os

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.environment_variables import OTEL_EXPORTER_OTLP_TRACES_PROTOCOL
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from distributed.errors import StartupError
from runtime.frontend.call_record import CallRecord

TRACED_CHOICES = 64  # A larger batch's stages would overflow the exporter's queue.


class Tracing:
    """Spans are made once a call has ended, from the times that it recorded."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        self._model_name = model_name
        # The detector reads `$OTEL_SERVICE_NAME` and `$OTEL_RESOURCE_ATTRIBUTES`.
        resource = Resource.create({SERVICE_NAME: "lockstep"}).merge(
            OTELResourceDetector().detect()
        )
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("lockstep")

    def write(self, record: CallRecord) -> None:
        def nanoseconds(monotonic: float) -> int:
            return int(record.unix_time * 1e9) + int((monotonic - record.started) * 1e9)

        span = self._tracer.start_span(
            f"{record.method} {record.route}",
            TraceContextTextMapPropagator().extract(record.trace_context),
            trace.SpanKind.SERVER,
            self._attributes(record),
            start_time=nanoseconds(record.started),
        )
        if record.error and record.error.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        inside = trace.set_span_in_context(span)
        for one in record.job.generations[:TRACED_CHOICES] if record.job else ():
            where = {"lockstep.choice": one.index, "lockstep.dp_rank": one.route.group}
            for name, start, end in one.stages():
                self._tracer.start_span(
                    name, inside, attributes=where, start_time=nanoseconds(start)
                ).end(nanoseconds(end))
        span.end(nanoseconds(record.ended))

    def close(self) -> None:
        self._provider.shutdown()

    def _attributes(self, record: CallRecord) -> dict[str, str | int]:
        attributes: dict[str, str | int] = {
            "http.request.method": record.method,
            "http.route": record.route,
            "http.response.status_code": record.status,
            "lockstep.request_id": record.id,
        }
        if job := record.job:
            attributes |= {
                "gen_ai.response.model": self._model_name,
                "gen_ai.response.id": job.generations[0].request.rid,
                "gen_ai.usage.input_tokens": job.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": job.cached_tokens,
                "gen_ai.usage.output_tokens": job.completion_tokens,
            }
        return attributes


def _exporter(endpoint: str) -> SpanExporter:
    url = endpoint if "://" in endpoint else f"http://{endpoint}"
    protocol = os.environ.get(OTEL_EXPORTER_OTLP_TRACES_PROTOCOL) or "grpc"
    if protocol == "grpc":
        return GrpcExporter(url)
    if protocol == "http/protobuf":
        return HttpExporter(url)
    raise StartupError(
        f"${OTEL_EXPORTER_OTLP_TRACES_PROTOCOL} must be grpc or http/protobuf, not {protocol!r}"
    )
