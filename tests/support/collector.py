"""An OTLP/HTTP receiver on loopback."""

import threading

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.provider import Handler, Loopback


class Collector(Loopback):
    def __init__(self):
        super().__init__(_Collecting)
        self.answering = threading.Event()
        self.answering.set()
        self.environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}

    def _sent(self, signal, kind):
        return [kind.FromString(each.body) for each in self.received if each.path == f"/v1/{signal}"]

    def spans(self, name=None):
        resources = [each for sent in self._sent("traces", ExportTraceServiceRequest) for each in sent.resource_spans]
        spans = [span for each in resources for scope in each.scope_spans for span in scope.spans]
        return [span for span in spans if name in (None, span.name)]

    def logs(self):
        resources = [each for sent in self._sent("logs", ExportLogsServiceRequest) for each in sent.resource_logs]
        return [record for each in resources for scope in each.scope_logs for record in scope.log_records]

    def metrics(self):
        """The latest points of each sum."""
        [resource] = self._sent("metrics", ExportMetricsServiceRequest)[-1].resource_metrics
        return {each.name: each.sum.data_points for scope in resource.scope_metrics for each in scope.metrics}

    def total(self, name):
        return sum(point.as_int or point.as_double for point in self.metrics()[name])


class _Collecting(Handler):
    def do_POST(self):
        self.receive()
        self.server.answering.wait()
        self.answer(200, b"", {"content-type": "application/x-protobuf"})


def attributes(item):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in item.attributes}
