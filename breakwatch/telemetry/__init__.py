"""Verdicts as OpenTelemetry spans, events and metrics. Nothing of OpenTelemetry is imported unless someone listens."""

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from breakwatch.telemetry.otlp import Exporters
    from breakwatch.telemetry.signals import Signals

_SDKS = ("opentelemetry.sdk.metrics", "opentelemetry.sdk.logs")
PROVIDER_SDK_SCOPE = "com.anthropic.sdk"

_wanted: set[str] = set()
_exporters: "Exporters | None" = None
_hosts: "Signals | None" = None


def use_environment() -> None:
    """For our own commands: export each signal for which the `OTEL_*` variables name a destination."""
    variable = os.environ.get
    for signal in ("TRACES", "METRICS", "LOGS") if variable("OTEL_SDK_DISABLED", "").lower() != "true" else ():
        has_endpoint = variable("OTEL_EXPORTER_OTLP_ENDPOINT") or variable(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
        if "otlp" in (variable(f"OTEL_{signal}_EXPORTER") or ("otlp" if has_endpoint else "")):
            _wanted.add(signal)


def _host_traces() -> bool:
    trace: Any = sys.modules.get("opentelemetry.trace")
    return hasattr(trace, "get_tracer_provider") and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider
    )


def prepare() -> None:
    """Imports and sets up what `destination` needs, so it is never called on a thread of ours."""
    global _exporters, _hosts
    if _wanted and not _host_traces():
        if _exporters is None:
            from breakwatch.telemetry.otlp import Exporters

            _exporters = Exporters(_wanted)
    elif _hosts is None and (_host_traces() or any(name in sys.modules for name in _SDKS)):
        from breakwatch.telemetry.signals import Signals

        _hosts = Signals()


def destination() -> "Signals | None":
    """Where verdicts go now, if anywhere. A host that traces has chosen its own exporters."""
    return _exporters.signals if _exporters and not _host_traces() else _hosts


def export(deadline: float) -> bool:
    """Sends what our own exporters still hold. False if time ran out. The host's are the host's to flush."""
    return _exporters is None or _exporters.export(deadline)


def traceparent_of(span: Any) -> str | None:
    """The host's span. Inside `send`, the current one may be the provider SDK's own, just below it."""
    if span is None:
        return None
    context = span.get_span_context()
    if getattr(getattr(span, "instrumentation_scope", None), "name", "").startswith(PROVIDER_SDK_SCOPE):
        context = span.parent or context
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}" if context.is_valid else None


def _forget_exporters() -> None:
    global _exporters
    _exporters = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_exporters)  # their threads do not come along
