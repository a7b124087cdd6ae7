"""Builds prompts that keep their cache. It sends nothing: it gives request fields for your own SDK call."""

from breakwatch.prompt.conversation import Conversation
from breakwatch.prompt.sections import (
    Prompt,
    Section,
    StaticSectionChanged,
    context,
    dangerously_uncached,
    dynamic,
    static,
)
from breakwatch.prompt.system import splitting_sections
from breakwatch.prompt.tools import Mode, Tool, ToolCall, ToolSet

__all__ = [
    "Conversation",
    "Mode",
    "Prompt",
    "Section",
    "StaticSectionChanged",
    "Tool",
    "ToolCall",
    "ToolSet",
    "context",
    "dangerously_uncached",
    "dynamic",
    "splitting_sections",
    "static",
]
