"""How to call a provider: the address, the key and the headers. Only `verify` calls one."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import quote, urlsplit

from breakwatch.providers.endpoints import ROUTING_HEADERS
from breakwatch.providers.resending import key_for_run

_PATHS = {  # the API's version, and the rest
    "anthropic": ("/v1", "/messages"),
    "openai-chat": ("/v1", "/chat/completions"),
    "openai-responses": ("/v1", "/responses"),
    "gemini": ("/v1beta", "/models/{}:generateContent"),
}
_OTHER_DIALECTS = {
    "bedrock": "Bedrock's Converse API",
    "gemini-interactions": "Gemini's Interactions API",
    "ollama": "Ollama's own API",
    "genai": "the API behind a trace, which does not show the request itself",
}
_OTHER_PATHS = {
    "/invoke": "Bedrock's InvokeModel API",
    "/publishers/": "Vertex AI",
    "/endpoints/": "Vertex AI",
    "/responses/compact": "OpenAI's compaction API",
}
_ANTHROPIC_VERSION = "2026-10-21"
_ANTHROPIC_KEYS, _GOOGLE_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), ("GOOGLE_API_KEY", "GEMINI_API_KEY")
# A known host gets its own key whatever API it speaks, so that one provider is never shown another's.
_KEYS_BY_HOST = {
    "api.anthropic.com": _ANTHROPIC_KEYS,
    "*.googleapis.com": _GOOGLE_KEYS,
    "api.openai.com": ("OPENAI_API_KEY",),
    "*.openai.azure.com": ("AZURE_OPENAI_API_KEY",),
    "*.cognitiveservices.azure.com": ("AZURE_OPENAI_API_KEY",),
    "*.services.ai.azure.com": ("ANTHROPIC_FOUNDRY_API_KEY", "AZURE_OPENAI_API_KEY"),
    "bedrock-*.amazonaws.com": ("AWS_BEARER_TOKEN_BEDROCK",),
    "bedrock-*.api.aws": ("AWS_BEARER_TOKEN_BEDROCK",),
    "ollama.com": ("OLLAMA_API_KEY",),
    "openrouter.ai": ("OPENROUTER_API_KEY",),
    "api.deepseek.com": ("DEEPSEEK_API_KEY",),
    "api.fireworks.ai": ("FIREWORKS_API_KEY",),
    "api.groq.com": ("GROQ_API_KEY",),
    "api.mistral.ai": ("MISTRAL_API_KEY",),
    "api.moonshot.ai": ("MOONSHOT_API_KEY",),
    "api.moonshot.cn": ("MOONSHOT_API_KEY",),
    "api.together.xyz": ("TOGETHER_API_KEY",),
    "api.x.ai": ("XAI_API_KEY",),
    "dashscope*.aliyuncs.com": ("DASHSCOPE_API_KEY",),
}


def unsupported_api(dialect: str, recorded_url: str = "") -> str | None:
    """The API's name, if breakwatch cannot call it."""
    names = (name for part, name in _OTHER_PATHS.items() if part in urlsplit(recorded_url).path)
    return next(names, None if dialect in _PATHS else _OTHER_DIALECTS[dialect])


def usual_dialect(model: str) -> str:
    return {"claude": "anthropic", "gemini": "gemini"}.get(
        model.removeprefix("models/").partition("-")[0], "openai-chat"
    )


def request_url(upstream: str, dialect: str, model: str) -> str:
    """`upstream` is a base URL, with or without the API's version.

    OpenAI's SDK adds no version to its base URL, so for those APIs one is added only to a bare host.
    """
    version, path = _PATHS[dialect]
    base = upstream.removesuffix(path)
    prefix = urlsplit(base).path
    has_version = re.search(r"/v\d\w*$", prefix) or (prefix and dialect.startswith("openai"))
    return base + ("" if has_version else version) + path.format(quote(model.removeprefix("models/"), safe=""))


def key_variables(upstream: str, dialect: str) -> tuple[str, ...]:
    """The first of them that is set holds the key."""
    usual = {"anthropic": _ANTHROPIC_KEYS, "gemini": _GOOGLE_KEYS}.get(dialect, ("OPENAI_API_KEY",))
    host = urlsplit(upstream).hostname or ""
    return next((names for pattern, names in _KEYS_BY_HOST.items() if fnmatchcase(host, pattern)), usual)


def key_header(dialect: str, key: str) -> dict[str, str]:
    return {"x-goog-api-key": key} if dialect == "gemini" else {"authorization": f"Bearer {key}"}


def headers_for(dialect: str, recorded: Mapping[str, str], run_id: str) -> dict[str, str]:
    """Of the recorded headers, it keeps only those that bear on the cache."""
    headers = {name: key_for_run(recorded[name], run_id) for name in ROUTING_HEADERS & recorded.keys()}
    if dialect == "anthropic":
        headers |= {"anthropic-version": _ANTHROPIC_VERSION, "anthropic-beta": recorded.get("anthropic-beta", "")}
    sendable = {name: value for name, value in headers.items() if value and value.isascii()}
    return {"content-type": "application/json", **sendable}
