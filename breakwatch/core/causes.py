"""Every cause of lost cache, in one table: what it is called, whether it is an alarm, and how to mend it.

A new cause is a row here, the check that finds it in `detector/judging`, and a line in docs/causes.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Status = Literal["hit", "cold", "break", "miss", "uncached", "failed"]

# For advice between openings: the `fixed` tokens, those `behind` what varies, and the provider's name for a `marker`.
Values = Mapping[str, str | None]


class Advice(NamedTuple):
    fix: str  # "{section}", "{varying}" and the `Values` are filled in
    remedy: str | None = None  # the name by which `whatif` replays the fix. A case without one has its cause's


@dataclass(frozen=True, slots=True)
class Cause:
    status: Status  # of a turn whose first finding this is
    title: str  # "{}" is the section. A finding that has a pattern takes the pattern's title
    advice: Advice
    order: int  # a turn's findings are listed by this, so that the first is the one that costs the most
    avoidable: bool = True
    has_own_title: bool = False  # it keeps its title unless the pattern is a value that varies
    # Other advice for particular cases, by a name that the check gives, "PATTERN: SECTION", the pattern or the section.
    cases: Mapping[str, Advice] = field(default_factory=dict)
    between_requests: Advice | None = None  # for a request with no parent, whose loss is against its workload


class Pattern(NamedTuple):
    """The narrowest kind of difference between two versions of a text."""

    title: str
    varying: str | None = None  # for a value that changes by itself: what advice calls it
    avoidable: bool = True
    is_slip: bool = False  # the text was meant to be the same


PATTERNS = {
    "timestamp": Pattern("A timestamp in {}", "the clock"),
    "identifier": Pattern("An id in {}", "the id"),
    "counter": Pattern("A changing number in {}", "the number"),
    "reordered": Pattern("A new order in {}", is_slip=True),
    "key_order": Pattern("Reordered JSON keys in {}", is_slip=True),
    "whitespace": Pattern("Changed whitespace in {}", is_slip=True),
    "encoding": Pattern("A changed encoding in {}", is_slip=True),
    "added": Pattern("Added: {}"),
    "removed": Pattern("Removed: {}"),
    "swapped": Pattern("Some {} replaced others"),
    "moved": Pattern("Moved: {}", is_slip=True),
    "cleared": Pattern("Cleared: {}"),
    "truncated": Pattern("The oldest {} were dropped"),
    "compacted": Pattern("A summary replaced the {}", avoidable=False),
    "edited": Pattern("Different text in {}"),
}

NO_REMEDY = "none"
_TO_NEWEST = "into the newest user message, and leave it there on later turns"
_REPLAY = "Keep past messages as the bytes first sent, and replay those."
_SORT_TOOLS = "Sort the tools by name. A set, or servers that connect in any order, shuffles them."
_KEEP_TOOLS = "Keep the tool list whole. Announce a mode in a message, and refuse the call when it is not allowed."
_IN_TOOLS_OR_SYSTEM = {
    "side request": Advice(
        "Send a summary or other side request with the parent's tools and system text, and append the instruction."
    ),
    "another agent": Advice(
        "Most of the system text was replaced. For a side request or a handoff, keep it, "
        "and send the new instructions as a message."
    ),
}


MAY_CHANGE_ANSWERS = "Reordering a prompt may change its answers, so check them."
_OUT_OF_THE_SETUP = Advice(
    "{lie_behind}Move {varying} after all the fixed text, into the first user message{and_mark}. " + MAY_CHANGE_ANSWERS,
    "move_fixed_first",
)
_SHARE_SETTING = Advice(
    "The same {fixed} tokens are sent with another {section} each time. Give every request of this workload the same.",
    "keep_setting",
)
_PROVEN = Advice("{section} has differed on every miss, and on no hit. Keep it the same.")


def _pin(what: str) -> Advice:
    return Advice(f"Pin each conversation to one {what}: caches are not shared between them.")


CAUSES = {
    "model_changed": Cause(
        "break",
        "Another model",
        Advice(
            "Keep one model for the conversation. Give the other its task as a sub-agent, with a brief.", "hand_off"
        ),
        order=0,
        between_requests=Advice(
            "The same {fixed} tokens go to another model each time, and each has its own cache. Keep to one.",
            "keep_setting",
        ),
    ),
    "route_changed": Cause(
        "break",
        "A change of {}",
        Advice("Keep {section} the same for the whole conversation.", "keep_setting"),
        order=10,
        between_requests=_SHARE_SETTING,
        cases={
            "prompt_cache_key": Advice("Keep one prompt_cache_key for a conversation and its forks."),
            "proven": _PROVEN,
            "routing key": Advice("This provider picks its server by {section}. Keep it the same, in forks too."),
            "workspace": _pin("workspace"),
            "host": _pin("host or region"),
            "upstream": Advice("Pin the gateway to one upstream provider: caches are not shared between them."),
            "the old upstream caches": Advice("Pin the gateway to {before}, which caches: upstreams share no cache."),
            "the new upstream caches": Advice("Pin the gateway to {after}, which caches: upstreams share no cache."),
        },
    ),
    "tools_changed": Cause(
        "break",
        "A change to {}",
        Advice("Freeze each tool's definition for the conversation. Announce changes in a message.", "hold"),
        order=20,
        between_requests=Advice(
            "{lie_behind}Give every request the same tool definitions, and say what differs in the user message.",
            "move_fixed_first",
        ),
        cases={
            **_IN_TOOLS_OR_SYSTEM,
            "varying": Advice(
                "Take {varying} out of the tool's definition. State it in a message, or let the tool fill it in.",
                "move_to_tail",
            ),
            "added": Advice(
                "Send every tool on every turn. Defer rare ones behind a search tool, and make a mode a message.",
                "keep_tools",
            ),
            "deferred": Advice(
                "A deferred function's name and description are still in the prompt. Defer it inside a namespace.",
                "keep_tools",
            ),
            "removed": Advice(_KEEP_TOOLS, "keep_tools"),
            "swapped": Advice(
                "Send the same tools on every request, and say at the end of the message which of them to use.",
                "keep_tools",
            ),
            "reordered": Advice(_SORT_TOOLS),
            "reordered: tools": Advice(_SORT_TOOLS, "sort_tools"),
            "removed: tools": Advice(_KEEP_TOOLS, "reuse_prefix"),
            "key_order": Advice("Build each tool's schema once and reuse it, or serialise it with sorted keys."),
        },
    ),
    "system_changed": Cause(
        "break",
        "A change to {}",
        Advice("Read this section once per conversation. Send later changes as a message.", "hold"),
        order=30,
        between_requests=_OUT_OF_THE_SETUP,
        cases={
            **_IN_TOOLS_OR_SYSTEM,
            "varying": Advice(
                f"Move {{varying}} {_TO_NEWEST}. "
                "The end of the system prompt is not enough: the history after it would still be lost.",
                "move_to_tail",
            ),
            **{
                f"{pattern}: system > billing line": Advice(
                    "Claude Code adds this line, and only Anthropic's own API leaves it out of the prompt. "
                    "Set CLAUDE_CODE_ATTRIBUTION_HEADER=0, or strip the line in the gateway."
                )
                for pattern in ("identifier", "counter", "edited")
            },
            "added": Advice("Decide the sections once per conversation. Send what arrives later as a message."),
            "removed": Advice("Decide the sections once per conversation. To withdraw one, say so in a message."),
            "reordered": Advice(
                "Sort these items before joining them. A set, or a directory listing, has no fixed order."
            ),
            "key_order": Advice("Serialise this JSON with sorted keys."),
            "whitespace": Advice(
                "Build this text once and reuse it. Normalise line ends when you load it from a file."
            ),
            "encoding": Advice("Build this text once and reuse it. Use one Unicode form and one JSON encoder."),
            "moved": Advice("Send the system text as the same blocks on every turn."),
        },
    ),
    # A setting is listed after the changes to the first level that it loses, so this order is only its latest.
    "setting_changed": Cause(
        "break",
        "A change of {}",
        Advice("Keep {section} the same for the whole conversation.", "keep_setting"),
        order=35,
        between_requests=_SHARE_SETTING,
        cases={
            "proven": _PROVEN,
            "tool_choice": Advice(
                "Keep tool_choice the same for the whole conversation. Ask for the tool in a message instead."
            ),
            "effort": Advice(
                "Choose the effort once per conversation, or change it with a message where the model allows that."
            ),
            "turned off": Advice('The request turns caching off. Leave out "cache_control": "off".'),
            "thinking": Advice("Choose the thinking mode and budget once per conversation."),
            "image": Advice(
                "The first image, or removing the last one, restarts the cached history. Send it early, and keep it."
            ),
            "screenshot": Advice(
                "The first screenshot restarts the cached history, once. Keep at least one in the history after that."
            ),
            "output format": Advice(
                "Keep one output format, or ask for structure through a tool that is always there."
            ),
            "anthropic-beta": Advice(
                "Send the same beta headers on every turn, even once the feature is no longer in use."
            ),
        },
    ),
    "history_changed": Cause(
        "break",
        "A change to {}",
        Advice(_REPLAY, "keep_history"),
        order=40,
        cases={
            "varying": Advice(
                f"Leave {{varying}} in past messages as it was first sent. Put the new value {_TO_NEWEST}."
            ),
            "another agent": Advice("Hand the other agent the history as it was sent, and append to it."),
            "the previous answer": Advice(
                "This server keeps its own answer in the cache. Replay it byte for byte as it was generated: "
                "do not parse, sort or tidy it.",
                NO_REMEDY,
            ),
            "the previous reasoning": Advice(
                "This server keeps its own answer in the cache, reasoning included. Send that back too.",
                NO_REMEDY,
            ),
            "cleared": Advice(
                "Clear old results in batches, seldom: each clearing pays again for everything after it."
            ),
            "truncated": Advice(
                "Drop old messages in large batches, seldom. A window that slides on every turn is never cached."
            ),
            "compacted": Advice(
                "Expected after a summary. Keep the tools and system text unchanged, and compact seldom."
            ),
            "moved": Advice(
                "Leave this block in the message that first carried it, and add a new one to the newest message."
            ),
            "removed": Advice(
                "Leave what was sent where it was. Put a passing note last, after all that is to be cached."
            ),
            "removed: messages > thinking": Advice("This model keeps earlier reasoning. Send it back as it came."),
            "added": Advice("Append new content where it was produced, never ahead of what has been sent."),
            "key_order": Advice(f"{_REPLAY} A database or a JSON round trip has reordered these keys."),
        },
    ),
    "out_of_order": Cause(
        "break",
        "Fixed text comes after what varies in {}",
        Advice(
            "{lie_behind}Put the fixed text first and {varying} last{and_mark}. " + MAY_CHANGE_ANSWERS,
            "move_fixed_first",
        ),
        order=45,
        has_own_title=True,
        cases={"file": Advice("It is the same file under another name each time. Derive the name from its content.")},
    ),
    "marker_dropped": Cause(
        "break",
        "The cache marker was dropped",
        Advice("Put a cache marker on the last block of every request.", "add_marker"),
        order=50,
    ),
    "marker_misplaced": Cause(
        "break",
        "The cache marker is in the wrong place",
        Advice("Add a cache marker at the end of the shared part, before the text that differs.", "add_marker"),
        order=50,
        between_requests=Advice(
            "The first {fixed} tokens repeat, and are cached only together with what follows them. "
            "End a block where they end, and put the cache marker ({marker}) there.",
            "mark_fixed",
        ),
        cases={
            "none left": Advice(
                "The history after the last marker ({marker}) is not cached, and a request may have no more of them. "
                "Move one to the last block on every request."
            ),
            "behind": Advice(
                "The last marker ({marker}) stops short of the end of the prompt, so what follows it is paid for in "
                "full, and again on the next turn. Mark the last block."
            ),
        },
    ),
    "lookback_exceeded": Cause(
        "break",
        "Too many blocks since the last cache entry",
        Advice("Keep a marker where the previous request had its last one, or add one every 15 blocks.", "add_marker"),
        order=50,
        cases={"explicit": Advice("Explicit mode does not look back. Keep the previous request's breakpoint too.")},
    ),
    "expired": Cause(
        "break",
        "The cache expired while idle",
        Advice("If such pauses are common, `breakwatch why` says whether a longer lifetime would pay.", "lifetime"),
        order=60,
        avoidable=False,
        cases={
            "no longer lifetime": Advice(
                "This endpoint and model offer no longer lifetime. Only shorter pauses would keep the cache."
            )
        },
        between_requests=Advice(
            "Requests with these {fixed} fixed tokens come too far apart. `breakwatch why` says whether "
            "sending them together, or a longer lifetime where there is one, would pay."
        ),
    ),
    "race": Cause(
        "break",
        "Sent before the cache was written",
        Advice("Send one request first to warm the cache, and fan out once its response has begun.", "warm"),
        order=60,
    ),
    "no_marker": Cause(
        "uncached",
        "No cache marker ({})",
        Advice("Turn caching on: put a marker ({marker}) on the system prompt and on the last message.", "add_marker"),
        order=70,
        between_requests=Advice(
            "{fixed} tokens repeat between requests. Put a cache marker ({marker}) where they end, "
            "and none on the text that varies.",
            "mark_fixed",
        ),
        cases={
            "history": Advice("The growing history is not cached. Put a marker ({marker}) on the last message too."),
            "named cache": Advice(
                "Only the named cache is read, and the history after it is paid for on every turn. Move the history "
                "into a new cache every few turns, or name none and leave it to the implicit cache.",
                NO_REMEDY,
            ),
            "instructions": Advice(
                "This model does not cache `instructions`. Send the text as a leading developer message.", NO_REMEDY
            ),
        },
    ),
    "prompt_suggestion": Cause(
        "miss",
        "A prompt suggestion paid for the history again",
        Advice(
            "Claude Code sends the conversation once more to suggest your next prompt. "
            "Turn prompt suggestions off in /config, or set CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION=false.",
            NO_REMEDY,
        ),
        order=70,
    ),
    "no_cache": Cause(
        "uncached",
        "Nothing has ever been cached here ({})",
        Advice(
            "This endpoint has never reported a read or a write for this model, so no change to the prompt is known "
            "to help. Check that it has a prompt cache, that it reports it, and that no gateway strips markers.",
            NO_REMEDY,
        ),
        order=70,
        avoidable=False,
        cases={
            "known": Advice("{known}"),
            "upstream": Advice(
                "The upstream {section} has never reported a read or a write for this model. Route to one that caches."
            ),
        },
    ),
    "below_minimum": Cause(
        "uncached",
        "Too short to be cached ({})",
        Advice("The text that repeats is under this model's minimum of {minimum} tokens, so it cannot be cached."),
        order=70,
        avoidable=False,
        cases={
            "measured": Advice(
                "The marker is on the wire, and the provider wrote nothing. So the marked text is under this model's "
                "real minimum, although {minimum} tokens is what is documented."
            ),
            "model": Advice(
                "This workload was cached on {before}. It now goes to {after}, which caches nothing under {minimum} "
                "tokens, and its fixed text has {fixed}. Go back to the old model, or accept the full price."
            ),
        },
    ),
    "server_edit": Cause(
        "miss",
        "The server dropped content ({})",
        Advice("The server dropped content by itself. If context editing did it, clear more at a time, less often."),
        order=80,
        avoidable=False,
        cases={
            "compaction": Advice("The server summarised the history, so the summary had to be cached anew."),
            "shrunk": Advice(
                "The request grew and the server counted less, so it or a gateway cut the prompt. "
                "Check its context limit and its truncation setting."
            ),
            "thinking": Advice(
                "This model drops earlier thinking at each new user turn. A model that keeps it also keeps the cache."
            ),
        },
    ),
    "provider_miss": Cause(
        "miss",
        "The provider missed",
        Advice("The request was intact, and the provider did not read its cache. No change to it would have helped."),
        order=90,
        avoidable=False,
        cases={
            "answer": Advice(
                "The server evaluated its own previous answer again, though it has read such answers before. "
                "Its template or tokenizer may render the text otherwise than it was generated."
            ),
            "last marker ignored": Advice(
                "The last block is marked, but the cache ends well before it. Check that no gateway drops that marker."
            ),
            "marker on an image": Advice(
                "The marked tool result holds an image, and is not cached. Send the image after it, and mark that."
            ),
            "markers ignored": Advice(
                "The request has markers, but nothing is written. Either the marked text is under the model's "
                "minimum, which may be above the {minimum} tokens that are documented, or a gateway strips them."
            ),
            "replicas": Advice(
                "It read just what the request {back} turns back had left, and so did earlier turns. The conversation "
                "is being spread over replicas that each have their own cache. Keep it on one replica."
            ),
            "partly kept": Advice(
                "The prompt only grew, and the server kept just its start. A model with sliding-window or recurrent "
                "layers resumes only from a checkpoint: keep more of those (--ctx-checkpoints in llama.cpp). "
                "Otherwise the rest was evicted: give the cache more memory."
            ),
            "batch": Advice(
                "A batch runs at another time and place than live requests, and its cache is best effort. Give the "
                "shared text the longest lifetime that the provider has, and let one item write it first."
            ),
        },
    ),
    "unexplained": Cause(
        "miss",
        "A loss that this source cannot explain",
        Advice("Record the requests themselves, with `breakwatch run` or the proxy."),
        order=90,
        avoidable=False,
        cases={
            "traces without content": Advice(
                "Turn on the instrumentation's content capture, with no limit on an attribute's length: for "
                "OpenTelemetry's own, OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY. "
                "Or record the requests themselves, with `breakwatch run` or the proxy."
            ),
            "litellm without content": Advice(
                "Log whole messages: set turn_off_message_logging to false, and use a logger that does not cut them."
            ),
        },
    ),
}

# Of a workload and not of a request, so no verdict has one. Its plan finds them.
WORKLOAD_CAUSES = {
    "unread_writes": "Cache writes that nothing reads",
    "needless_lifetime": "A longer lifetime than is needed",
}


def is_avoidable(cause: str, pattern: str | None) -> bool:
    return CAUSES[cause].avoidable and (pattern is None or PATTERNS[pattern].avoidable)


def title_of(cause: str, pattern: str | None, section: str) -> str:
    known = PATTERNS[pattern] if pattern else None
    if known and (known.varying or not CAUSES[cause].has_own_title):
        return known.title.format(section)
    title = CAUSES[cause].title
    return title.format(section) if section else title.replace(" ({})", "").format("")
