"""The judge changes nothing, and needs only reads."""

import copy
import json
from contextlib import closing

from breakwatch.core.exchange import Exchange
from breakwatch.detector import Parser, SectionFinder, judge
from breakwatch.providers import tables
from breakwatch.storage import Database, StoredHistory
from tests.support.log import Log, run


def test_a_turn_is_judged_in_a_read_transaction_and_left_as_it_was(store):
    log = Log("responses")
    chat = log.talk(1)
    run("import", "-", stdin=log.text())
    body = {**chat.body("responses"), "input": "And then?", "previous_response_id": "resp_0"}
    exchange = Exchange(url=chat.url("responses"), dialect="openai-responses", request=json.dumps(body).encode())
    rules = tables.load().rules
    parsed = Parser(rules, keeps_text=True).parse(exchange)
    before = copy.deepcopy(parsed.turn.fields), parsed.turn.thread
    with closing(Database(store, create=False)) as database, database.transaction():  # PostgreSQL refuses writes in it
        history = StoredHistory(database, rules)
        sections = SectionFinder().reading(parsed.content, history.content)
        first, second = (judge(parsed.turn, history, sections, None) for _ in range(2))
    assert (first.verdict, first.verdict.parent) == (second.verdict, 1)
    assert any(field.held for field in first.turn.fields)
    assert (parsed.turn.fields, parsed.turn.thread) == before
