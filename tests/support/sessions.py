"""Claude Code sessions in which everything happens."""

import random

from tests.support.chat import Chat, prose
from tests.support.log import Log, tick

EVENTS = "idle", "system", "tools", "edit", "rewind", "model", "setting", "unread", "retry"


def eventful(seed):
    choose, log, chat = random.Random(seed), Log(), Chat()
    for turn, event in enumerate([None] * 4 + choose.sample([*EVENTS, *[None] * 24], 33)):
        if event == "system":
            tick(chat, turn)
        elif event == "tools":
            chat.tools[f"tool{turn}"] = prose(turn, 60)
        elif event == "edit":
            chat.messages[choose.randrange(0, len(chat.messages), 2)] = f"Cleared {turn}"
        elif event == "rewind":
            del chat.messages[choose.randrange(2, len(chat.messages), 2) :]
        elif event == "model":
            chat.model = "claude-opus-4-6"
        elif event == "setting":
            chat.extra["tool_choice"] = {"type": "any"}
        elif event == "unread":
            log.cache = type(log.cache)()
        if event == "retry":
            chat.messages.pop()
        else:
            chat.ask(prose((seed, turn), 150))
        log.send(chat, after=900 if event == "idle" else 10)
    return log


def with_markers_moved(written, seed):
    """Some requests mark an earlier message too, or in place of the last, or ask for an hour."""
    choose = random.Random(seed)
    for marks in [row["cacheControl"] for row in written if row["type"] == "api-request"][2:]:
        earlier = {
            **marks[-1],
            "path": ["messages", max(0, marks[-1]["path"][1] - choose.choice([1, 2])), "content", 0],
        }
        long = [{**each, "value": {"type": "ephemeral", "ttl": "1h"}} for each in marks]
        marks[:] = choose.choice([[marks[0], earlier, marks[1]], [marks[0], earlier], long, *[marks] * 9])
    return written
