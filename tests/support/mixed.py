"""A log with several dialects, conversations and causes."""

from tests.support.chat import Chat, prose
from tests.support.log import Log, tick


def mixed_log():
    log = Log()
    clocked, steady = Chat(), Chat(sections={"Job": prose("job", 1300)}, tools={})
    steady.ask("Review the parcel policy.")
    for turn in range(4):
        tick(clocked, turn)
        log.send(clocked.ask())
        log.send(steady).ask()
    steady.messages[0] += " Edited."
    log.send(steady)
    log.send(steady.ask(), after=600)
    log.dialect = "chat"
    other = log.talk(2, Chat(sections={"Task": prose("task", 1300)}, messages=["Hello.", "Hi."]))
    del other.tools["search"]
    log.talk(1, other)
    return log


def comparable(verdicts):
    return [{key: value for key, value in each.items() if key not in ("file", "line")} for each in verdicts]
