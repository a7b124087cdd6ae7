"""Turns what hosts pass to an SDK into plain data. They put the SDK's own response objects into their history."""

import base64
import json
from collections.abc import Mapping
from typing import Any


def copy_of(value: Any) -> Any:
    """Shares nothing mutable with `value`. Bytes stay bytes, as boto3 wants them."""
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, Mapping):
        return {key: copy_of(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [copy_of(element) for element in value]
    if hasattr(value, "model_dump"):
        unsent = getattr(value, "__api_exclude__", None)  # what the SDKs add to a parsed reply
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=unsent)
    raise ValueError(f"the request holds a {type(value).__name__}, which is not JSON")


def dumps(value: Any) -> str:
    return json.dumps(copy_of(value), default=lambda data: base64.b64encode(data).decode())
