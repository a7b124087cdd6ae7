"""A transcript's request, whose messages are known by their hashes and are read only on demand.

To judge a miss, it is *folded* together with its parent: each long stretch of messages that both sent becomes one item.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

import msgspec
from rapidfuzz.distance import Indel
from xxhash import xxh3_128_hexdigest

from breakwatch.core.exchange import FOLD
from breakwatch.core.words import utf8

_OPEN_AT_START = 4  # of a history that has changed. Two replies tell a dropped start from a dropped middle
_OPEN_IN_DROPPED = 6  # three replies, which tell a summary from a window that slides
_MIN_FOLDED = 8  # messages. A cache looks back about that far, so a fold is taken to stop it
_USUAL_TOKENS = 100
_IMAGE = b'"type":"image"'
_key_of, _tokens_of = attrgetter("key"), attrgetter("tokens")

Items = dict[str, list[bytes]]


class Missing(Exception):
    """The transcript lacks a message that a request lists."""


class Message:
    __slots__ = ("key", "text", "tokens")

    def __init__(self, key: str, text: bytes | None = None) -> None:
        self.key, self.text = key, text
        self.tokens = _USUAL_TOKENS  # until usage shows what it added

    def read(self) -> bytes:
        """Gives its JSON, or raises `Missing`."""
        if self.text is None:
            raise Missing
        return self.text


class Request:
    """Its messages are the first `length` of a list that later requests may append to."""

    __slots__ = ("_messages", "_setup", "field", "length")

    def __init__(self, setup: Items, field: str, messages: list[Message], length: int) -> None:
        """`field` names the list of messages. If `setup` has that name too, those items come first in it."""
        self._setup, self.field, self._messages, self.length = setup, field, messages, length

    def messages(self, start: int = 0) -> list[Message]:
        return self._messages[start : self.length]

    def shares_list_with(self, other: "Request") -> bool:
        """True if one of the two is known to begin with all of the other's messages."""
        return self._messages is other._messages

    @property
    def is_marked_at_end(self) -> bool:
        return False

    def setup(self) -> Items:
        """Gives its lists without the messages."""
        return {self.field: [], **self._setup}

    def marked(self) -> Mapping[int, bytes]:
        """Gives the messages that have markers, by index. Raises `Missing`."""
        return {}

    def items(self, folds: Mapping[range, bytes] = {}) -> Items:
        """Gives its lists, with a fold in place of each of these stretches. Raises `Missing`."""
        items, marked, start = self.setup(), self.marked(), 0
        listed = items[self.field] = [*items[self.field]]
        for stretch in (*sorted(folds, key=attrgetter("start")), range(self.length, self.length)):
            listed += [marked.get(at) or self._messages[at].read() for at in range(start, stretch.start)]
            listed += [folds[stretch]] if stretch else []
            start = stretch.stop
        return items


def are_harmless(messages: Iterable[Message], lookback: int) -> bool:
    """False if adding them might lose the cache, by an image or by more blocks than it looks back. Raises `Missing`."""
    text = b"".join(message.read() for message in messages)
    return _IMAGE not in text and text.count(b'"type":') < lookback


def folded(parent: Request, request: Request) -> tuple[Items, Items]:
    """Gives the lists of both, with the same folds for what they share. Raises `Missing`."""
    pair = _folded(parent, request, ())
    if any(_IMAGE in text for items in pair for text in items[request.field]):
        # A prompt's first image loses the cache, so an earlier one must not be hidden.
        pictured = (at for at, message in enumerate(parent.messages()) if _IMAGE in message.read())
        return _folded(parent, request, [next(pictured, 0)])
    return pair


def _folded(parent: Request, request: Request, also_open: Sequence[int]) -> tuple[Items, Items]:
    old, old_folds, new_folds = parent.messages(), dict[range, bytes](), dict[range, bytes]()
    kept_open = {*range(0 if parent.shares_list_with(request) else _OPEN_AT_START), *parent.marked(), *also_open}
    # A marker that has moved back reads up to the reply before it. The last reply shows where the parent ended.
    near_ends = [at - back for at in (*request.marked(), request.length - 1) for back in range(3)]
    for is_shared, was, now in _aligned(parent, request):
        if is_shared:
            shift = now.start - was.start
            stretches = _between(was, {*kept_open, *(at - shift for at in near_ends)})
        else:
            stretches = _between(was[len(now) + _OPEN_IN_DROPPED : -2], kept_open)
        for stretch in stretches:
            old_folds[stretch] = fold = _fold_of(old[stretch.start : stretch.stop])
            if is_shared:
                new_folds[range(stretch.start + shift, stretch.stop + shift)] = fold
    return parent.items(old_folds), request.items(new_folds)


def _aligned(parent: Request, request: Request) -> Iterator[tuple[bool, range, range]]:
    """Pairs the stretches of their messages, and says of each pair whether the two are equal."""
    if parent.shares_list_with(request):
        shared = [(0, 0, min(parent.length, request.length))]
    else:
        old, new = (list(map(_key_of, side.messages())) for side in (parent, request))
        shared = [(block.a, block.b, block.size) for block in Indel.opcodes(old, new).as_matching_blocks()]
    old_end = new_end = 0
    for old_start, new_start, size in (*shared, (parent.length, request.length, 0)):
        yield False, range(old_end, old_start), range(new_end, new_start)
        old_end, new_end = old_start + size, new_start + size
        yield True, range(old_start, old_end), range(new_start, new_end)


def _between(stretch: range, kept_open: Iterable[int]) -> Iterator[range]:
    """Gives the parts of a stretch that lie between the open messages and are long enough to fold."""
    start = stretch.start
    for end in (*sorted(at for at in kept_open if at in stretch), stretch.stop):
        if end - start >= _MIN_FOLDED:
            yield range(start, end)
        start = end + 1


def _fold_of(messages: Sequence[Message]) -> bytes:
    digest = xxh3_128_hexdigest(utf8("".join(map(_key_of, messages))))
    return msgspec.json.encode({FOLD: digest, "messages": len(messages), "tokens": sum(map(_tokens_of, messages))})
