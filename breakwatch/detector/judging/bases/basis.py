"""What a turn is held against."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from breakwatch.core.causes import Values
from breakwatch.detector.prompts.diff.changes import Change
from breakwatch.detector.prompts.diff.scope import ScopeChange
from breakwatch.detector.prompts.parse.turn import Turn


@dataclass(frozen=True, slots=True, kw_only=True)
class Basis:
    """The functions are called only for a turn that has lost something, since they compare texts and read the store."""

    earlier: Turn
    reusable: int  # tokens that this turn could have read, had nothing differed
    cached: int  # those of them that `earlier` left in the cache. The rest repeat, and no marker covered them
    end: int  # the position in `earlier` at which the cached ones end
    repeats_to: int = 0  # the position in this turn at which the reusable ones end
    reply_start: int = 0  # the position in this turn of the reply to `earlier`. 0 if it does not continue it
    noise: int = 0  # a smaller shortfall is the provider's rounding, or an error in our estimate
    least_miss: float = 0  # a smaller loss that nothing explains is chance
    changes: Callable[[], list[Change]] = list
    scopes: Callable[[], Iterable[ScopeChange]] = tuple
    line: Callable[[], Iterable[Turn]] = tuple  # `earlier` and the requests like it before it, the newest first
    has_places: bool = True  # False if it cannot be told where in the prompt a difference lies
    advice: Values | None = None  # for an opening, whose advice is about its template
    case: str | None = None  # picks other advice for its changes

    @property
    def is_opening(self) -> bool:
        return self.advice is not None
