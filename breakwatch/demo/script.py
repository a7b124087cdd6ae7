"""The week. One job is mended on its third day, a release breaks the agent on its fifth, and a tenant's webhook then
sends its requests again and again."""

from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta

from breakwatch.core.exchange import Exchange, Provenance
from breakwatch.demo import workplace as given
from breakwatch.demo.agents import Agent, RebuiltAgent
from breakwatch.demo.provider import Provider
from breakwatch.demo.support import draft_reply, sort_message
from breakwatch.demo.workplace import Workplace

DAYS = 7
_MENDED_DAY, _CLOCK_DAY, _FLOOD_DAY = 2, 4, 5
_TENANTS = "acme", "globex", "initech", "umbrella"
_FLOOD = 4, 16  # requests, and how often each is sent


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
    agent.ask("The order list takes four seconds to load. Find the slow query.")
    agent.ask("Add the index that it needs.")
    agent.ask("Are there other queries like it?")


_TICKETS = _flaky_test, _refund_limit, _split_invoices, _stock_count, _tax_rounding, _release_notes, _slow_query


def service_of(kind: Callable[..., Agent]) -> str:
    return "demo-mended" if kind is RebuiltAgent else "demo"


def week(kind: Callable[..., Agent], days: range = range(DAYS)) -> Iterator[list[Exchange]]:
    """Gives the calls of each job in turn. It ends yesterday, and with `RebuiltAgent` those faults are left out."""
    is_sound, provider = kind is RebuiltAgent, Provider(f"{service_of(kind)}.invalid")
    for day in days:
        release = "1.4.0" if day < _MENDED_DAY else "1.4.1" if day < _CLOCK_DAY else "1.5.0"
        labels, today = Provenance(service=service_of(kind), release=release), date.today() - timedelta(DAYS - day)
        provider.now = datetime.combine(today, time(8)).timestamp()
        for number in range(100 * day, 100 * day + 24):
            provider.provenance = labels._replace(tags={"workload": "triage", "tenant": _TENANTS[number % 4]})
            sort_message(provider, number, is_mended=is_sound or day >= _MENDED_DAY)
        for hour, ticket in enumerate(_TICKETS, 9):
            yield provider.calls
            start, name = datetime.combine(today, time(hour)), ticket.__name__.strip("_").replace("_", "-")
            provider.calls, provider.now = [], start.timestamp()
            provider.provenance = labels._replace(
                conversation=f"{name}-{today:%m%d}", tags={"workload": "coding agent"}
            )
            ticket(kind(provider, Workplace(shows_seconds=day >= _CLOCK_DAY, now=start)))
        provider.now = datetime.combine(today, time(16)).timestamp()
        requests, copies = _FLOOD if day >= _FLOOD_DAY and not is_sound else (0, 0)
        for number in [*range(20), *(20 + at // copies for at in range(requests * copies))]:
            tenant = _TENANTS[number % 4] if number < 20 else "globex"
            provider.provenance = labels._replace(tags={"workload": "reply drafter", "tenant": tenant})
            draft_reply(provider, 100 * day + number)
        yield provider.calls
        provider.calls = []
