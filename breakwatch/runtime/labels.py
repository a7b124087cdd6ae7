"""What `breakwatch.prompt` knows about its sections. It is kept beside the wire, so that nothing extra is sent."""

from collections import OrderedDict
from contextlib import suppress

from breakwatch.core.exchange import SectionLabel

_MAX_LABELS = 10_000


class SectionLabels:
    """Takes no lock, which a forked child could inherit held. Each step is atomic, and a race only forgets a name."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[str, SectionLabel] = OrderedDict()
        self._new: dict[str, SectionLabel] = {}  # which the sidecar has not been sent

    def add(self, key: str, label: SectionLabel) -> None:
        self.by_key[key] = self._new[key] = label
        with suppress(KeyError):
            self.by_key.move_to_end(key)
            if len(self.by_key) > _MAX_LABELS:
                self._new.pop(self.by_key.popitem(last=False)[0])

    def take_new(self) -> dict[str, SectionLabel]:
        return dict(self._new.popitem() for _ in range(len(self._new)))

    def take_all(self) -> dict[str, SectionLabel]:
        self._new.clear()
        return dict(self.by_key)
