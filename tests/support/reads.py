"""Conversations whose usage is dictated, so that it can contradict the prompt."""

from tests.support.chat import Chat, prose
from tests.support.log import Log


def last(log):
    return log.verdicts()[-1]


def causes(verdict):
    return [each["cause"] for each in verdict["findings"]]


def with_reads(reads, dialect="chat", model=None, each=lambda chat, turn: {}, sizes=None):
    """A conversation that grows by 3,000 tokens a turn, and reads what it is told to. None reads all that it can."""
    log, chat = Log(dialect), Chat(model=model)
    for turn, read in enumerate(reads):
        size = sizes[turn] if sizes else 6000 + 3000 * turn
        read = size - 3000 if read is None else read
        chat.ask(prose(("long", turn), 2000))
        log.send(chat, usage=(size, read, size - read if dialect == "anthropic" else 0), **each(chat, turn))
    return log
