"""An OTLP receiver, built from OpenTelemetry's own gRPC service."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Span(NamedTuple):
    name: str
    trace: str
    id: str
    parent: str
    start: float
    end: float
    attributes: dict
    error: str


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self.flags = ["--enable-trace", "--otlp-traces-endpoint", self.address]
        self._server.start()

    def Export(self, request, context):
        scopes = (scope for each in request.resource_spans for scope in each.scope_spans)
        self.spans += [_read(span) for scope in scopes for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def named(self, name, **attributes):
        wanted = {f"kv.{key}": value for key, value in attributes.items()}.items()
        return [s for s in self.spans if s.name == name and wanted <= s.attributes.items()]

    def inside(self, parent):
        return [span for span in self.spans if span.parent == parent.id]

    def close(self):
        self._server.stop(None).wait()


def _read(span):
    ids = (each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id))
    times = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
    values = {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in span.attributes}
    return Span(span.name, *ids, *times, values, span.status.message)
