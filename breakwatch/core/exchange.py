"""The one record that every source of traffic makes: a request and what came back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from breakwatch.core.words import safe_name

BOUNDARY = "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__"
MAX_BODY_BYTES = 64 * 2**20
TOO_LARGE = f"the request is larger than {MAX_BODY_BYTES >> 20} MB"
MAX_TAGS, MAX_TAG_NAME, MAX_TAG_VALUE = 16, 64, 200


class SectionLabel(NamedTuple):
    """What `breakwatch.prompt` knows about a block of system text, and does not send."""

    name: str
    dynamic: bool
    reason: str  # why the section is recomputed on every turn, if it is


class Provenance(NamedTuple):
    """Whose request it is. None of this is sent to the provider."""

    conversation: str | None = None  # the name that the user gave it
    service: str | None = None
    release: str | None = None
    traceparent: str | None = None
    run_id: int | None = None  # which `breakwatch run` recorded it
    origin: str | None = None  # the user's own line that made the call
    span: str | None = None  # the name of the span that enclosed it
    tags: Mapping[str, str] = MappingProxyType({})
    exported_workload: str | None = None  # its id in the store that it was exported from

    @property
    def workload_tag(self) -> str | None:
        return self.tags.get("workload")


def checked_tags(tags: Mapping[str, object]) -> dict[str, str]:
    """Within the limits, and safe to store. If there are too many, `workload` is among those that are kept."""
    names = sorted(tags, key=lambda name: name != "workload")[:MAX_TAGS]
    pairs = ((safe_name(name, MAX_TAG_NAME), safe_name(str(tags[name]), MAX_TAG_VALUE)) for name in sorted(names))
    return {name: value for name, value in pairs if name and value}


@dataclass(slots=True, kw_only=True)
class Exchange:
    """Bodies are decompressed wire bytes. Header names are in lower case. Times are seconds."""

    url: str
    dialect: str
    request: bytes
    request_headers: Mapping[str, str] = field(default_factory=dict)
    status: int = 200
    response: bytes = b""
    response_headers: Mapping[str, str] = field(default_factory=dict)
    error: str | None = None  # the kind of a failed connection; never its message, which may quote a URL
    time: float | None = None
    first_byte: float | None = None
    duration: float | None = None
    provenance: Provenance = field(default_factory=Provenance)
    labels: Mapping[str, SectionLabel] = field(default_factory=dict)  # by the block's digest, in hex
    is_retrieval: bool = False  # it only fetches the response of an earlier request, which ran in the background
    batch_id: str | None = None  # its `custom_id`, if it is part of a batch
    reply_summary: bytes | None = None  # what `export` writes in place of `response`
    exported_others: Mapping[str, int] | None = None  # and in place of the members that the store does not keep


class Unreadable(ValueError):
    """A generation request whose body cannot be judged. The message never quotes the body."""
