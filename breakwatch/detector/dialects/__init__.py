"""One module per wire format. Nothing else reads a provider's JSON."""

import re

from breakwatch.detector.dialects import anthropic, converse, gemini, openai_chat, openai_responses
from breakwatch.detector.dialects.base import Dialect

BY_NAME: dict[str, Dialect] = {
    module.DIALECT.name: module.DIALECT for module in (anthropic, openai_chat, openai_responses, converse, gemini)
}

_ANTHROPIC_BODY = re.compile(rb'[{,]\s*"anthropic_version"\s*:')


def dialect_for(name: str, url: str, body: bytes) -> Dialect:
    """Bedrock's InvokeModel carries the model's own format, so there the body and the model decide."""
    if name == "bedrock" and "/converse" not in url:
        if "anthropic." in url or _ANTHROPIC_BODY.search(body):
            return anthropic.DIALECT
        if url and "nova" not in url and b'"schemaVersion"' not in body:
            return openai_chat.DIALECT
    return BY_NAME[name]
