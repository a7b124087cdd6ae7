"""Tells you why your LLM prompt cache stopped hitting.

The names below, `breakwatch.testing` and `breakwatch.prompt` are the public interface. Everything else is private.
"""

from breakwatch.api import configure, conversation, flush, install, preview, uninstall, unwrap, wrap
from breakwatch.exchange import BOUNDARY
from breakwatch.verdict import Finding, Verdict

__all__ = [
    "BOUNDARY",
    "Finding",
    "Verdict",
    "configure",
    "conversation",
    "flush",
    "install",
    "preview",
    "uninstall",
    "unwrap",
    "wrap",
]
