"""Tells you why your LLM prompt cache stopped hitting.

The names below, `breakwatch.testing`, `breakwatch.prompt` and `breakwatch.query` are the public interface.
Everything else is private.
"""

from breakwatch.core.exchange import BOUNDARY
from breakwatch.core.verdict import Finding, Verdict
from breakwatch.runtime.api import configure, conversation, flush, install, preview, tags, uninstall, unwrap, wrap

__all__ = [
    "BOUNDARY",
    "Finding",
    "Verdict",
    "configure",
    "conversation",
    "flush",
    "install",
    "preview",
    "tags",
    "uninstall",
    "unwrap",
    "wrap",
]
