"""What is said about a turn, under which names. docs/telemetry.md is the reference, and the names are a promise."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from breakwatch.core.settings import Settings
from breakwatch.core.verdict import PublicSection, Verdict, alarms, share_of
from breakwatch.core.words import headline, visible
from breakwatch.providers import DIALECTS

if TYPE_CHECKING:  # the host imports this module, and must not load the detector
    from breakwatch.detector import Parsed

Attributes = dict[str, str | int | float | bool | tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class Event:
    verdict: Verdict
    start_ns: int
    end_ns: int
    traceparent: str | None
    attributes: Attributes
    labels: Attributes  # for metrics, so only values of which there are few
    alarm: str | None  # the text of the log event, if there is one
    genai: tuple[str, Attributes] | None  # the name and attributes of a GenAI span, if one was asked for


def event_of(verdict: Verdict, parsed: "Parsed", settings: Settings, public_section: PublicSection) -> Event:
    exchange, tokens = parsed.exchange, verdict.tokens
    alarming = alarms(verdict, settings.ignore)
    first = next(iter(alarming or verdict.findings), None)
    section = public_section(verdict, first) if first else None
    labels = {
        "provider": verdict.provider,
        "model": verdict.model,
        "status": verdict.status,
        "evidence": verdict.evidence,
        "cause": first and first.cause,
        "avoidable": bool(alarming),
    }
    details = {
        "turn": verdict.turn,
        "parent": verdict.parent,
        "conversation": exchange.provenance.conversation if exchange.titled else verdict.conversation,
        "service": verdict.service,
        "release": verdict.release,
        "workload": verdict.workload,
        "workload_name": verdict.tags.get("workload"),
        "origin": verdict.origin,
        **{f"tag.{visible(name)}": value for name, value in verdict.tags.items()},
        "tokens.input": tokens.input,
        "unseen": verdict.unseen or None,
        "static_hash": verdict.static_hash,
        "pattern": first and first.pattern,
        "section": section,
        "zone": first and first.zone,
        "fix": first and first.fix,
        "causes": tuple(finding.cause for finding in verdict.findings) or None,
        "tokens.reusable": tokens.reusable,
        "tokens.read": tokens.read,
        "tokens.written": tokens.write,
        "tokens.lost": tokens.lost,
        "input_usd": verdict.input_usd,
        "lost_usd": verdict.lost_usd,
        "before": first.before if first and settings.otel_text else None,
        "after": first.after if first and settings.otel_text else None,
    }
    start = time.time() if exchange.time is None else exchange.time
    return Event(
        verdict=verdict,
        start_ns=round(start * 1e6) * 1000,
        end_ns=round((start + (exchange.duration or 0)) * 1e6) * 1000,
        traceparent=parsed.turn.provenance.traceparent,
        attributes=_known({**labels, **details}, "breakwatch."),
        labels=_known(labels, "breakwatch."),
        alarm=f"{headline(first.cause, first.pattern, section)}: {share_of(verdict, [first]).tokens:,} tokens lost"
        if first and alarming
        else None,
        genai=_genai(verdict, parsed) if settings.otel_genai else None,
    )


def _genai(verdict: Verdict, parsed: "Parsed") -> tuple[str, Attributes]:
    turn, exchange, tokens = parsed.turn, parsed.exchange, verdict.tokens
    operation = DIALECTS[turn.context.dialect].operation
    host, _, port = turn.context.host.rpartition(":")
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": verdict.provider,
        "gen_ai.request.model": turn.context.model,
        "gen_ai.request.stream": turn.reply.streamed,
        "gen_ai.response.model": turn.reply.model,
        "gen_ai.response.id": verdict.response_id,
        "gen_ai.conversation.id": exchange.provenance.conversation,  # the convention forbids a made-up one
        "gen_ai.usage.input_tokens": tokens.input,
        "gen_ai.usage.output_tokens": turn.reply.usage.output,
        "gen_ai.usage.cache_read.input_tokens": tokens.read,
        "gen_ai.usage.cache_write.input_tokens": tokens.write,
        "server.address": (host if port.isdecimal() else turn.context.host) or None,
        "server.port": int(port) if port.isdecimal() else None,
        "error.type": (exchange.error or str(exchange.status)) if verdict.status == "failed" else None,
    }
    return visible(f"{operation} {turn.context.model or ''}".strip()), _known(attributes)


def _known(values: Mapping[str, object], prefix: str = "") -> Attributes:
    return {
        prefix + name: visible(value) if isinstance(value, str) else value
        for name, value in values.items()
        if isinstance(value, str | int | float | tuple)
    }
