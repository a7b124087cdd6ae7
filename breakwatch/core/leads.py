"""What a source can show just before a call. After a loss that nothing explains, such an event is a *lead*."""

from enum import StrEnum


class Lead(StrEnum):
    """The most telling first. The values are stored, and quote no prompt."""

    SUGGESTION = "a request for a prompt suggestion"
    NEW_VERSION = "a new version of the agent"
    LIMIT = "a limit error"
    RESUME = "a resume"
    TOOL_SEARCH = "ToolSearch"
    TOOL_LIST = "a change of MCP servers or deferred tools"
    SKILL = "a skill"
    CLEARED = "a clearing of old tool results"
    SHRANK_AFTER_REASONING = "a prompt that shrank at a new message that followed reasoning"
    SHRANK = "a prompt that shrank"
    LATE_REPLY = "a wait of over 4 minutes for the reply"
    MODE = "a change of mode or permissions"
    ERROR = "an API error"
    COMMAND = "a slash command"
    INTERRUPTION = "an interruption"
    NEW_DATE = "a change of date"
    IMAGE = "an image"
    INSTRUCTIONS = "an edit to the agent's instructions file"
    PLACE = "a change of folder or branch"
    PAUSE = "a pause of over 4 minutes"
    SUB_AGENT = "a sub-agent's run"
    MANY_TOOLS = "ten or more tool calls at once"
    AFTER_REASONING = "a new message that followed reasoning"
    NEW_MESSAGE = "a new message"
    UNCACHED = "a call that showed no use of the cache"
    LARGE_GROWTH = "a prompt that grew by over 10,000 tokens"


LONG_WAIT_SECONDS = 240  # nearly the shortest lifetime
UNPROVED = ("unexplained", "provider_miss")  # the causes that only say that no cause was found
SEPARATOR = "|"  # between the events of a stored turn
