"""Each endpoint: what the rules expected, what was seen, and how well the model now fits."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from breakwatch.core import words
from breakwatch.core.words import counted, visible
from breakwatch.detector import TRAITS, Fit
from breakwatch.present.finding import indented
from breakwatch.present.style import TERMINAL, Palette

_NO_FIGURES = "Nothing could be learned: there are no cache figures, and the waits do not tell."
_NOT_MODELLED = (
    "Nothing could be learned: each read depends on something else, such as a named cache or a changed setting."
)
_ALWAYS_SHOWN = "lifetime", "minimum", "order", "reads"


def caches_text(fits: Sequence[Fit], stored: int, palette: Palette = TERMINAL) -> Group:
    """`stored` counts the requests in scope."""
    parts = [part for fit in fits for part in (Text(), *_endpoint(fit, palette))][1:]
    if (sampled := sum(len(fit.observed.traffic) for fit in fits)) < stored:
        note = f"The fit rests on {sampled:,} recent requests, of {stored:,}. Use --until to fit older ones."
        parts += [Text(), Text(note, palette.muted)]
    return Group(*parts)


def _endpoint(fit: Fit, palette: Palette) -> Iterator[RenderableType]:
    requests = counted(len(fit.observed.traffic), "request")
    yield Text.assemble((visible(fit.destination.name), "bold"), (f"  {requests}", palette.muted))
    body: list[RenderableType] = [Text(_fidelity(fit), palette.warn if fit.fidelity.is_poor else "")]
    table = Table("trait", "expected", "seen", "evidence", box=None, pad_edge=False, header_style=palette.muted)
    for name, (value, expected, evidence) in fit.seen().items():
        tested = "" if evidence else fit.tested(name)
        if evidence or tested or (value is not None and name in _ALWAYS_SHOWN):
            seen = TRAITS[name].shown(value) if evidence or name == "reads" else ""
            cells = name, TRAITS[name].shown(expected), seen, evidence or tested or "Not put to the test."
            table.add_row(*(Text(visible(cell)) for cell in cells), style=None if evidence else palette.muted)
    body += [table, *(Text(visible(sentence)) for sentence in [fit.contrast.words] if sentence)]
    for name, was in fit.earlier.seen().items() if fit.earlier else ():
        if fit.earlier and name in fit.earlier.learned and name not in fit.learned:
            body.append(Text(visible(f"Before that, {name} was {TRAITS[name].shown(was.value)}. {was.evidence}")))
    if fit.timing:
        body.append(Text(f"It evaluates about {1 / fit.timing.seconds_per_token:,.0f} tokens a second."))
    yield indented(*body)


def _fidelity(fit: Fit) -> str:
    if (error := fit.fidelity.share_wrong) is None:
        has_figures = any(prompt.turn.measured_read is not None for prompt in fit.observed.traffic.values())
        return _NOT_MODELLED if has_figures else f"{_NO_FIGURES} {fit.figures_advice}".strip()
    if not fit.observed.chances(fit.without("reads")) and not fit.learned:
        return "Nothing could be learned yet: as they were sent, no request could have read what another had cached."
    source = "the reads that its waits show" if fit.observed.is_timed else "its figures"
    since = f" since {words.minute_of(fit.since)}" if fit.since else ""
    fits = f"Turn by turn, the fitted model is {words.percent(error)} off {source}{since}."
    if fit.fidelity.is_poor:
        return f"{fits} That is too poor a fit for a plan to promise anything, and a limit below is only a lead."
    return fits
