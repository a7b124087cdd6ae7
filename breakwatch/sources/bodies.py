"""What every source does with HTTP headers and bodies."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from breakwatch.core.exchange import MAX_BODY_BYTES

Headers = Iterable[tuple[Any, Any]]  # names and values, as bytes or text
_DECODE_STEP = 16384


def allowed(headers: Headers, names: Collection[str]) -> dict[str, str]:
    kept: dict[str, str] = {}
    for name, value in headers:
        if (name := _text(name).lower()) in names:
            kept[name] = f"{kept[name]},{_text(value)}" if name in kept else _text(value)
    return kept


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def decoded(body: bytes, encoding: str | None) -> bytes:
    """As much as can be decompressed of a body that may be cut short, stopping just past the size limit."""
    if not encoding:
        return body
    import httpx2  # not at the top: `import breakwatch` loads the standard library only

    def steps() -> Iterator[bytes]:
        return (body[start : start + _DECODE_STEP] for start in range(0, len(body), _DECODE_STEP))

    pieces, size = [], 0
    try:
        for piece in httpx2.Response(200, headers={"content-encoding": encoding}, content=steps()).iter_bytes():
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_BODY_BYTES:
                break
    except httpx2.DecodingError:
        pass
    return b"".join(pieces)
