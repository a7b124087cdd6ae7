"""The judge changes nothing, and needs only reads."""

import copy
import json
from contextlib import closing

from breakwatch.core.exchange import Exchange
from breakwatch.detector import Parser, Texts, judge
from breakwatch.providers import tables
from breakwatch.storage import Batch, Database, HistoryBefore, Queries, StoredHistory
from tests.support.log import Log, run


def test_a_turn_is_judged_in_a_read_transaction_and_left_as_it_was(store):
    log = Log("responses")
    chat = log.talk(1)
    run("import", "-", stdin=log.text())
    body = {**chat.body("responses"), "input": "And then?", "previous_response_id": "resp_0"}
    exchange = Exchange(url=chat.url("responses"), dialect="openai-responses", request=json.dumps(body).encode())
    rules = tables.load().rules
    parsed = Parser(rules, "text").parse(exchange)
    turn = parsed.turn.but(id=2, filed_at=2e9)
    before = copy.deepcopy(turn.fields), turn.thread
    with closing(Database(store, create=False)) as database, database.transaction():  # PostgreSQL refuses writes in it
        batch = Batch(StoredHistory(database, rules), Queries(database).state())
        history = HistoryBefore(batch, turn)
        texts = Texts(batch, parsed)
        first, second = (judge(turn, history, texts, None) for _ in range(2))
    assert (first.verdict, first.verdict.parent) == (second.verdict, 1)
    assert any(field.held for field in first.turn.fields)
    assert (turn.fields, turn.thread) == before
