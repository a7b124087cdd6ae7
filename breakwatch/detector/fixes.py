"""The advice that goes with a finding. It depends on the place as much as on the cause."""

_TO_NEWEST = "into the newest user message, and leave it there on later turns"
_NOT_THE_END = " The end of the system prompt is not enough: the history after it would still be lost."
_REPLAY = "Keep past messages as the bytes first sent, and replay those."
_VOLATILE = {"timestamp": "the clock", "identifier": "the id", "counter": "the number"}

_TOOLS = {
    "added": "Send every tool on every turn. Defer rare ones behind a search tool, and make a mode a message.",
    "removed": "Keep the tool list whole. Announce a mode in a message, and refuse the call when it is not allowed.",
    "reordered": "Sort the tools by name. A set, or servers that connect in any order, shuffles them.",
    "key_order": "Build each tool's schema once and reuse it, or serialise it with sorted keys.",
}
_SYSTEM = {
    "added": "Decide the sections once per conversation. Send what arrives later as a message.",
    "removed": "Decide the sections once per conversation. To withdraw one, say so in a message.",
    "reordered": "Sort these items before joining them. A set, or a directory listing, has no fixed order.",
    "key_order": "Serialise this JSON with sorted keys.",
    "whitespace": "Build this text once and reuse it. Normalise line ends when you load it from a file.",
    "encoding": "Build this text once and reuse it. Use one Unicode form and one JSON encoder.",
    "moved": "Send the system text as the same blocks on every turn.",
}
_HISTORY = {
    "cleared": "Clear old results in batches, seldom: each clearing pays again for everything after it.",
    "truncated": "Drop old messages in large batches, seldom. A window that slides on every turn is never cached.",
    "compacted": "Expected after a summary. Keep the tools and system text unchanged, and compact seldom.",
    "moved": "Leave this block in the message that first carried it, and add a new one to the newest message.",
    "removed": "Leave what was sent where it was. Put a passing note after the last cache marker instead.",
    "added": "Add new content to the newest message, never to an earlier one.",
    "key_order": f"{_REPLAY} A database or a JSON round trip has reordered these keys.",
}
_SETTINGS = {
    "tool_choice": "Keep tool_choice the same for the whole conversation. Ask for the tool in a message instead.",
    "effort": "Choose the effort once per conversation, or change it with a message where the model allows that.",
    "thinking": "Choose the thinking mode and budget once per conversation.",
    "image": "The first image, or removing the last one, restarts the cached history. Send it early, and keep it.",
    "output format": "Keep one output format, or ask for structure through a tool that is always there.",
    "anthropic-beta": "Send the same beta headers on every turn, even once the feature is no longer in use.",
    "prompt_cache_key": "Keep one prompt_cache_key for a conversation and its forks.",
    "workspace": "Pin each conversation to one workspace: caches are not shared between them.",
    "host": "Pin each conversation to one host or region: caches are not shared between them.",
    "upstream": "Pin the gateway to one upstream provider: caches are not shared between them.",
}
_CAUSES = {
    "model_changed": "Keep one model for the conversation. Give the other its task as a sub-agent, with a brief.",
    "marker_dropped": "Put a cache marker on the last block of every request.",
    "marker_misplaced": "Add a cache marker at the end of the shared part, before the text that differs.",
    "lookback_exceeded": "Keep a marker where the previous request had its last one, or add one every 15 blocks.",
    "expired": "Use a longer cache lifetime if such pauses are common. It costs more to write.",
    "race": "Send one request first to warm the cache, and fan out once its response has begun.",
    "no_marker": "Turn caching on: mark the end of the system prompt and the last message.",
    "below_minimum": "Nothing to mend: the prompt is shorter than the least that this model caches.",
    "server_edit": "The server dropped content by itself. If context editing did it, clear more at a time, less often.",
    "provider_miss": "Nothing to mend in the request: it was intact, and the provider did not read its cache.",
}

SIDE_REQUEST = (
    "Send a summary or other side request with the parent's tools and system text, and append the instruction."
)
ANOTHER_AGENT = (
    "Most of the system text was replaced. For a side request or a handoff, keep it, "
    "and send the new instructions as a message."
)
UNCACHED = 'This section is declared uncached, because "{}". Each change loses the history: send it as a reminder.'
UNMARKED_HISTORY = "Only the system prompt is cached. Put a marker on the last message too."
INSTRUCTIONS = "This model does not cache `instructions`. Send the text as a leading developer message."
MARKERS_IGNORED = "The request has markers, but nothing is written. Check that no gateway strips them."
THINKING_STRIPPED = (
    "This model drops earlier thinking at each new user turn. A model that keeps it also keeps the cache."
)


def for_change(cause: str, pattern: str, *, first_turn: bool = False) -> str:
    volatile = _VOLATILE.get(pattern)
    if first_turn and (volatile or pattern in ("edited", "added", "removed")):
        what = volatile or "what differs between conversations"
        return f"Move {what} after the cache marker, into the first user message, so that conversations share the rest."
    if cause == "tools_changed":
        if volatile:
            return f"Take {volatile} out of the tool's definition. State it in a message, or let the tool fill it in."
        return _TOOLS.get(pattern, "Freeze each tool's definition for the conversation. Announce changes in a message.")
    if cause == "system_changed":
        if volatile:
            return f"Move {volatile} {_TO_NEWEST}.{_NOT_THE_END}"
        return _SYSTEM.get(pattern, "Read this section once per conversation. Send later changes as a message.")
    if volatile:
        return f"Leave {volatile} in past messages as it was first sent. Put the new value {_TO_NEWEST}."
    return _HISTORY.get(pattern, _REPLAY)


def for_setting(name: str) -> str:
    return _SETTINGS.get(name, f"Keep {name} the same for the whole conversation.")


def for_cause(cause: str) -> str:
    return _CAUSES[cause]
