"""What an edit may and may not do to the requests that `whatif --output` writes."""

import json
import random
from datetime import datetime

import pytest

from breakwatch.detector.prompts.parse.shapes import gist_of
from tests.support.cache import BillingCache
from tests.support.chat import Chat, prose
from tests.support.jobs import payload
from tests.support.log import Log, rows, run, tick

ROLE = prose("role", 3000)


def planned(log):
    run("import", "-", stdin=log.text())
    return [line for line in rows("whatif") if line["title"]]


def mended(*options):
    return [json.loads(line) for line in run("whatif", "--output", "-", *options).stdout.splitlines()]


def one_shots(count, chat_of, dialect="anthropic"):
    """`chat_of(number, pick)` gives a chat and its tags. The gaps are uneven, so that it is no batch."""
    log, pick = Log(dialect), random.Random(0)
    for number in range(count):
        chat, tags = chat_of(number, pick)
        if dialect == "anthropic":
            body = chat.ask(payload(number, 40)).body()
            del body["messages"][0]["content"][0]["cache_control"]
        else:
            body = chat.ask(payload(number, 40)).body(dialect)
        log.send(chat, body=body, after=pick.choice([5, 20, 280]), tags=tags)
    return log


def tools(*names):
    return {name: prose(name, 60) for name in names}


def names_of_tools(line):
    return {tool["name"] for tool in line["request"]["tools"]}


def test_tools_that_come_and_go_are_sent_whole_whatever_an_unrelated_tag_says():
    def chat_of(number, pick):
        tags = {"request": f"r{number}", "region": pick.choice(["north", "south"])}
        return Chat({"Role": ROLE}, tools(*sorted(pick.sample("abcdef", 3)))), tags

    assert "keep_tools" in [step["remedy"] for step in planned(one_shots(40, chat_of))]
    assert {frozenset(names_of_tools(line)) for line in mended()} == {frozenset("abcdef")}


@pytest.mark.parametrize("tag", ["tenant", "role"])
def test_a_tool_that_only_some_may_use_goes_to_nobody_else(tag):
    def chat_of(number, pick):
        is_admin = number % 2
        drawn = [*sorted(pick.sample("abcdef", 3)), *["refund"] * (is_admin and number % 8 > 1)]
        return Chat({"Role": ROLE}, tools(*drawn)), {tag: "admin" if is_admin else "viewer"}

    assert "keep_tools" in [step["remedy"] for step in planned(one_shots(60, chat_of))]
    assert {(line["tags"][tag], "refund" in names_of_tools(line)) for line in mended()} == {
        ("admin", True),
        ("viewer", False),
    }


def test_tools_that_follow_a_tag_with_many_values_are_no_step_and_their_cost_is_shown_apart():
    def chat_of(number, pick):
        user = number % 30
        return Chat({"Role": ROLE}, tools(*sorted(random.Random(user).sample("abcdef", 3)))), {"user": f"u{user}"}

    assert "keep_tools" not in [step["remedy"] for step in planned(one_shots(40, chat_of))]
    [apart] = [line for line in rows("whatif") if line["remedy"] == "keep_tools"]
    assert apart["deliberate"] and apart["saved_usd"] > 0
    assert "follow a tenant or a tag" in run("why").stdout


def test_tenants_whose_own_tools_come_first_are_told_to_share_the_rest():
    log, pick = Log(), random.Random(0)
    for number in range(40):
        tenant = f"shop{pick.randrange(12)}"
        chat = Chat({"Role": prose("role", 100)}, {**tools(f"{tenant}_ledger"), **tools(*"abcdefghijklmnopqrst")})
        log.send(chat.ask(payload(number, 40)), after=pick.choice([30, 100, 250]), tags={"tenant": tenant})
    steps = planned(log)
    assert [step["remedy"] for step in steps] == ["shared_tools_first", "place_markers"]
    lines = mended()
    assert all(line["request"]["tools"][-1]["name"] == f"{line['tags']['tenant']}_ledger" for line in lines)

    def cost(lines):
        cache = BillingCache()
        for line in lines:
            cache.now = datetime.fromisoformat(line["time"]).timestamp()
            cache.use(line["request"]["model"], line["request"])
        premium = sum(
            tokens * (0.25, 1)[ttl == "1h"] for bill in cache.receipts for ttl, tokens in bill.written.items()
        )
        return premium + sum(bill.input - 0.9 * bill.read for bill in cache.receipts)

    promised = sum(step["saved_usd"] for step in steps) / steps[0]["before_usd"]
    assert 0.5 < promised == pytest.approx(1 - cost(lines) / cost(log.lines), abs=0.03)


def test_a_pool_of_examples_is_sent_whole_to_those_who_draw_from_it():
    def chat_of(number, pick):
        owner = ["Aspen", "Birch"][number % 2]
        notes = [f"{owner} {at}: {' '.join(prose((owner, at), 90).split())}" for at in pick.sample(range(5), 4)]
        return Chat({"Notes": "\n".join(notes), "Role": ROLE}, {}), {"user": owner}

    assert "same_examples" in [step["remedy"] for step in planned(one_shots(40, chat_of))]
    systems = {(line["tags"]["user"], json.dumps(line["request"]["system"])) for line in mended()}
    assert sorted((user, text.count("Aspen"), text.count("Birch")) for user, text in systems) == [
        ("Aspen", 5, 0),
        ("Birch", 0, 5),
    ]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("1. Be brief.\n2. Cite it.", "1. Cite it.\n2. Be brief.", True),
        ("Tools: read, write, search", "Tools:  search, read, write\r\n", True),
        ('{"a": {"x": 1, "y": [2, 3]}, "b": 4}', '{\n "b": 4,\n "a": {"y": [3, 2], "x": 1}\n}', True),
        ("Allow refunds and deny exports.", "Allow exports and deny refunds.", False),
        ("Allowed: read, refund\nDenied: ban, export", "Allowed: read, export\nDenied: ban, refund", False),
        ('{"a": {"on": true}, "b": {"on": false}}', '{"a": {"on": false}, "b": {"on": true}}', False),
    ],
)
def test_only_the_order_of_lines_lists_and_members_leaves_a_text_the_same(one, other, is_same):
    assert (gist_of(one) == gist_of(other)) == is_same


@pytest.mark.parametrize(("owners", "definitions"), [(["all"] * 6, 1), ("abcdef", 6)])
def test_a_tool_with_a_clock_is_shared_only_if_nothing_else_differs(owners, definitions):
    log = Log()
    for owner in owners:

        def change(chat, turn, owner=owner):
            chat.tools["read"] = f"Now: 2026-11-03 09:{len(log.lines):02}:00. Reads the mailbox of {owner}."

        log.talk(3, Chat().ask(payload(len(log.lines))).ask("Yes."), change)
    assert planned(log)[0]["remedy"] == "stop_clock"
    assert len({line["request"]["tools"][0]["description"] for line in mended()}) == definitions


def test_each_tenant_gets_a_routing_key_of_its_own_that_does_not_name_it():
    def chat_of(number, pick):
        chat = Chat({"Role": ROLE}, {}, extra={"prompt_cache_key": f"call-{number}"})
        return chat, {"tenant": f"{'account/' * 12}{number % 2}"}

    planned(one_shots(20, chat_of, "chat"))
    sent = {
        (line["tags"]["tenant"], line["request"]["prompt_cache_key"])
        for line in mended("--remedy", "keep_setting=prompt_cache_key")
    }
    assert len(sent) == len({key for _, key in sent}) == 2
    assert all(len(key) <= 64 and "account" not in key for _, key in sent)


def test_a_request_that_is_made_to_think_gets_room_for_it():
    def change(chat, turn):
        chat.extra = {} if turn % 2 else {"max_tokens": 9000, "thinking": {"type": "enabled", "budget_tokens": 4000}}

    log = Log()
    log.talk(4, change=change)
    planned(log)
    requests = [line["request"] for line in mended("--remedy", "keep_setting=thinking")]
    assert {(request["thinking"]["budget_tokens"], request["max_tokens"]) for request in requests} == {(4000, 9000)}


@pytest.mark.parametrize("dialect", ["anthropic", "converse", "gemini", "chat"])
def test_a_lifetime_that_the_endpoint_lacks_is_never_written(dialect):
    log = Log(dialect)
    log.talk(3, after=400)
    planned(log)
    assert [line["request"] for line in mended("--remedy", "lifetime=7m")] == [line["request"] for line in log.lines]


def test_a_schema_in_changing_order_is_sent_in_one():
    def chat_of(number, pick):
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in pick.sample("abcde", 5)}}
        form = {"type": "json_schema", "json_schema": {"name": "grade", "schema": schema}}
        return Chat({"Role": ROLE}, {}, extra={"response_format": form}), {}

    planned(one_shots(12, chat_of, "chat"))
    assert len({json.dumps(line["request"]["response_format"]) for line in mended("--remedy", "same_schema")}) == 1


def test_a_step_shows_and_counts_every_line_that_it_moves():
    log = Log()
    for customer in ("Aspen", "Birch", "Cedar", "Elder"):

        def change(chat, turn, customer=customer):
            chat.sections["Session"] = f"Customer: {customer}\nTime: 2026-11-03 09:{len(log.lines):02}:00"

        log.talk(4, Chat({"Session": "", "Role": ROLE}).ask(payload(customer)).ask("Yes."), change)
    step, *_ = planned(log)
    assert (step["remedy"], step["changes"]) == ("move_to_tail", "content")
    assert "all that varies" in step["fix"] and "the clock included" in step["fix"]
    for side, place in (("before", "system"), ("after", "messages")):
        moved = [row for row in step["outline"][side] if row["moves"]]
        assert moved and all(row["place"].startswith(place) for row in moved)
        assert all("Customer: " in row["text"] and "Time: " in row["text"] for row in moved)
        assert [row["marker"] for row in step["outline"][side] if row["marker"]] == ["5m", "5m"]


def test_an_edit_that_is_priced_alone_says_what_it_saves_as_a_step():
    def change(chat, turn):
        tick(chat, len(log.lines))
        chat.tools = tools("read", "search", *["write"] * (turn % 4 < 2))

    log = Log()
    for number in range(3):
        log.talk(8, Chat().ask(payload(number)).ask("Yes."), change)
    assert [step["remedy"] for step in planned(log)][:2] == ["move_to_tail", "keep_tools"]
    assert "After the plan's earlier steps it saves $" in " ".join(
        run("whatif", "--remedy", "keep_tools").stdout.split()
    )


def test_a_documents_tokens_are_not_promised_for_the_text_beside_it():
    log = Log()
    for number in range(12):
        source = {"type": "base64", "media_type": "application/pdf", "data": f"{number:04}" * 500}
        content = [{"type": "document", "source": source}, {"type": "text", "text": "Summarise it."}]
        body = {
            "model": "claude-sonnet-4-6",
            "system": prose("brief", 200),
            "messages": [{"role": "user", "content": content}],
        }
        log.send(Chat(), body=body, usage=(9000, 0, 0))
    assert planned(log) == []


@pytest.mark.parametrize("dialect", ["anthropic", "chat"])
def test_a_finding_that_no_edit_undoes_still_has_a_fix(dialect):
    log = Log(dialect)
    for turn in range(4):
        log.send(Chat({"Role": prose("short", 500)}, {}).ask(payload(turn, 20)))
    log.talk(3, Chat({"Role": prose("short", 100)}, {}))
    fixes = [finding["fix"] for verdict in log.verdicts() for finding in verdict["findings"]]
    assert fixes and all("under this model's minimum" in fix for fix in fixes)
