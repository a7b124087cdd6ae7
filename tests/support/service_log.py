"""A service with 8 tenants, 6 workloads and 3 releases. The grader breaks in the second, and stays broken."""

from tests.support.chat import Chat, prose
from tests.support.jobs import RUBRIC, add, payload
from tests.support.log import Log, tick

JOBS = (
    "Write a title for the text",
    "Translate the text into French",
    "List the people that the text names",
    "Answer from the handbook",
)
RELEASES = "1.9.0", "1.10.0", "1.11.0"


def service_log(rounds=8):
    log = Log()
    for release in RELEASES:
        for number in range(rounds):
            line = {
                "after": 5,
                "tags": {"tenant": f"t{number % 8}"},
                "breakwatch": {"release": release, "origin": "app/jobs.py:7 in run"},
            }
            texts = [RUBRIC, payload(len(log.lines))]
            add(log, texts if release == "1.9.0" else texts[::-1], marked=int(release != "1.9.0"), line=line)
            for name in JOBS:
                add(
                    log,
                    [f"{name}.\n{prose(name, 900)}", payload(len(log.lines))],
                    marked=0,
                    system=f"{name}, please.",
                    line=line,
                )
            chat = Chat().ask(f"Where is order {len(log.lines)}?")
            log.talk(2, log.send(chat, **line), tick if release == "1.10.0" else None, **line)
    return log
