"""The name of the host's span that encloses a request.

The anthropic SDK makes a span of its own current while it sends, and a span does not know its parent's name. So the
function that starts that span is wrapped, to note the name first.
"""

import functools
import sys
from contextvars import ContextVar
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.telemetry import PROVIDER_SDK_SCOPE

_SDK_MODULE, _SDK_FUNCTION = "anthropic._base_client", "start_api_call_span"
_above_sdks: ContextVar[tuple[int, str | None]] = ContextVar("breakwatch_span_name", default=(0, None))


def watch_sdk() -> None:
    """Does nothing the second time, or for an SDK that makes no spans."""
    module = sys.modules.get(_SDK_MODULE)
    start: Any = getattr(module, _SDK_FUNCTION, None)
    if start is None or hasattr(start, "__wrapped__"):
        return

    @functools.wraps(start)
    def start_and_note(*args: Any, **options: Any) -> Any:
        span = start(*args, **options)
        if span is not None:
            with guarded:
                _above_sdks.set((id(span), getattr(current_span(), "name", None)))
        return span

    setattr(module, _SDK_FUNCTION, start_and_note)


def current_span() -> Any:
    trace = sys.modules.get("opentelemetry.trace")
    return getattr(trace, "get_current_span", lambda: None)()  # absent while it is being imported


def hosts_name_for(span: Any) -> str | None:
    sdks_span, name = _above_sdks.get()
    if id(span) == sdks_span:
        return name
    watch_sdk()  # it may have been imported after `install`
    is_sdks = getattr(getattr(span, "instrumentation_scope", None), "name", "").startswith(PROVIDER_SDK_SCOPE)
    return None if is_sdks else getattr(span, "name", None)
