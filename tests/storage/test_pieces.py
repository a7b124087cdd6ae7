"""Where a system text is cut, and what happens to one that is cut in two ways."""

import sqlite3
from contextlib import closing

from breakwatch.storage.format import encodings
from tests.support.chat import Chat
from tests.support.log import Log, rows, run, tick

TEXT = "".join(f"Rule {number}: answer question {number * number} with care.\n" for number in range(150))


def test_a_clock_renews_a_small_part_of_a_short_system_text():
    old, new = (encodings.take_strings(f"It is 09:0{minute}.\n{TEXT}", is_volatile=True)[2] for minute in (1, 2))
    assert b"".join(new.values()).decode() == f"It is 09:02.\n{TEXT}"
    assert sum(len(new[key]) for key in new.keys() - old.keys()) < len(TEXT) / 2


def test_a_text_that_is_sent_again_during_a_sweep_refers_to_the_pieces_that_are_spared(tmp_path):
    db, log = tmp_path / "store.db", Log()
    chat = log.talk(2, Chat(sections={"Rules": TEXT}), change=tick)
    run("import", "-", "--db", db, stdin=log.text())
    log.lines.clear()
    log.talk(1, Chat(sections=chat.sections, messages=["Another conversation.", "Yes."]))
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE state SET sweeps = 1, last_sweep = 1")
    run("import", "-", "--db", db, stdin=log.text())
    with closing(sqlite3.connect(db)) as connection:
        spared = dict(connection.execute("SELECT hash, refs FROM objects WHERE sweep = 1"))
    assert {ref for refs in spared.values() for ref in encodings.split(refs)} <= spared.keys()
    assert len(rows("turns", "--db", db)) == 3
