"""The day: a one-shot job, then for the agent a healthy ticket and one for each thing that breaks a cache."""

from collections.abc import Callable

import breakwatch
from breakwatch.demo import workplace as given
from breakwatch.demo.agents import Agent, RebuiltAgent
from breakwatch.demo.provider import Provider
from breakwatch.demo.triage import sort_messages
from breakwatch.demo.workplace import Workplace


def _flaky_test(agent: Agent) -> None:
    agent.ask("The checkout test fails about once in ten runs. Find out why.")
    agent.ask("Mend it, and run the suite.")


def _refund_limit(agent: Agent) -> None:
    agent.ask("A refund can be larger than its order. Where is that checked?")
    agent.workplace.rules += given.NEW_RULE
    agent.notice_rules()
    agent.ask("I have added a project rule. Make the code follow it.")


def _split_invoices(agent: Agent) -> None:
    agent.ask("We want one invoice for each shipment. How are they made now?")
    agent.plan(True)
    agent.ask("Plan the change before you touch anything.")
    agent.plan(False)
    agent.ask("The plan is good. Carry it out.")


def _stock_count(agent: Agent) -> None:
    agent.ask("The stock count sometimes goes below zero. Look into it.")
    agent.connect(given.LATE_TOOL)
    agent.ask("The ticket tracker is connected now. Has this happened before?")


def _tax_rounding(agent: Agent) -> None:
    agent.ask("Tax is a cent off on some orders. Trace how it is rounded.")
    agent.ask("Check coupons and the ledger for the same mistake.")
    agent.compact()
    agent.ask("Carry on, and round in one place only.")


def _release_notes(agent: Agent) -> None:
    agent.ask("What has changed in shipping since the last release?")
    agent.delegate("Draft two sentences of release notes: shipping costs now follow the parcel's weight.")
    agent.ask("Check that draft against the code.")


def _slow_query(agent: Agent) -> None:
    breakwatch.configure(release="1.5.0")
    agent.workplace.shows_seconds = True
    agent.ask("The order list takes four seconds to load. Find the slow query.")
    agent.ask("Add the index that it needs.")
    agent.ask("Are there other queries like it?")


_TICKETS = _flaky_test, _refund_limit, _split_invoices, _stock_count, _tax_rounding, _release_notes, _slow_query


def play(kind: Callable[..., Agent], pause: float = 0) -> None:
    """Records into the store that is configured. Each request takes `pause` seconds longer."""
    workplace = Workplace()
    breakwatch.configure(service="shop-agent", release="1.4.0")
    with breakwatch.wrap(Provider(pause).client()) as client:
        with breakwatch.tags(workload="triage"):
            sort_messages(client, is_mended=kind is RebuiltAgent)
        for ticket in _TICKETS:
            with breakwatch.conversation(ticket.__name__.strip("_").replace("_", "-")):
                ticket(kind(client, workplace))
