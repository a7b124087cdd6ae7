"""What a response tells us, whatever its wire format."""

import msgspec


class Usage(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Figures for the prompt as sent. `input` includes cached tokens. None means not reported."""

    input: int | None = None
    read: int | None = None
    write: int | None = None
    output: int | None = None
    summed: bool = False  # the server ran several passes and reported only their sum


class Reply(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Stored and exported as it is, so fields may be added but not renamed. It holds no generated text."""

    usage: Usage = Usage()
    id: str | None = None
    model: str | None = None
    failed: bool = False
    streamed: bool = False
    echoes: tuple[int, ...] = ()  # how the reply will look when a later request replays it
    server_edit: str | None = None  # what the server says it cleared or dropped
    miss_reason: str | None = None  # the provider's own diagnosis
    route: dict[str, str] = {}  # parts of the cache's scope that only the response reveals
