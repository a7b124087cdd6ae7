"""Small programs of the kind that breakwatch watches."""

import anthropic

import breakwatch
from tests.support.chat import Chat
from tests.support.log import stored


def claude(provider, kind=anthropic.Anthropic, **options):
    return kind(base_url=provider.url, **{"api_key": "dummy", "max_retries": 0, **options})


def converse(client, turns, change=None, chat=None):
    chat = chat or Chat()
    for turn in range(turns):
        if change:
            change(chat, turn)
        chat.messages.append(client.messages.create(**chat.ask().body()).content[0].text)
    return chat


def recorded(*args):
    assert breakwatch.flush(30)
    return stored(*args)


def figures(verdicts):
    return [(each["tokens"]["input"], each["tokens"]["read"]) for each in verdicts]


def billed(provider):
    return [usage[:2] for usage in provider.usages]
