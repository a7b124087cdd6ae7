"""One-shot jobs: requests that have no parent, made from one template."""

from tests.support.chat import MARK, POINT, Chat, prose
from tests.support.log import Log

RUBRIC = f"Grade the essay against this rubric.\n{prose('rubric', 1500)}"
SYSTEM = "You are a helpful assistant."


def payload(number, words=200):
    return f"Essay {number}:\n{prose(('essay', number), words)}"


def request_of(dialect, texts, *, marked=None, system=SYSTEM, model=None, **extra):
    """One user message with a block for each text, and a marker after the block `marked`."""
    chat = Chat(sections={"Role": system}, tools={}, messages=["\n\n".join(texts)], model=model, marked=False)
    body = {key: value for key, value in chat.body(dialect).items() if key not in ("tools", "toolConfig")}
    if dialect == "converse":
        body["messages"][0]["content"] = blocks = [{"text": text} for text in texts]
        if marked is not None:
            blocks.insert(marked + 1, POINT)
    elif "claude" in chat.url(dialect) + body.get("model", ""):
        body["messages"][0]["content"] = blocks = [{"type": "text", "text": text} for text in texts]
        if marked is not None:
            blocks[marked]["cache_control"] = MARK
    return chat, {**body, **extra}


def add(log, texts, *, line=None, **options):
    chat, body = request_of(log.dialect, texts, **options)
    log.send(chat, body=body, **(line or {}))
    return log


def job(texts_of, dialect="anthropic", count=8, log=None, **options):
    log = log or Log(dialect)
    for _ in range(count):
        add(log, texts_of(len(log.lines)), **options)
    return log


def broken_grader(dialect="anthropic", count=8, log=None, **options):
    return job(lambda number: [payload(number), RUBRIC], dialect, count, log, marked=1, **options)


def mended_grader(dialect="anthropic", count=8, log=None, **options):
    return job(lambda number: [RUBRIC, payload(number)], dialect, count, log, marked=0, **options)


def read_by_provider(log):
    return sum(each["tokens"]["read"] for each in log.verdicts())
