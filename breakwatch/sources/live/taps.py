"""Stands in for a response's stream, and gives the call each chunk as the host reads it."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from breakwatch.sources.live.call import Call


class Tap:
    """Finishes the call on close or when dropped, not only at the end: SDKs and hosts leave streams undrained."""

    def __init__(self, stream: Any, call: Call) -> None:
        self._stream, self._call = stream, call

    def __getattr__(self, name: str) -> Any:
        if name in ("_stream", "_call"):  # not set yet, in a copy
            raise AttributeError(name)
        return getattr(self._stream, name)

    def __del__(self) -> None:
        if call := vars(self).get("_call"):  # a copy that failed halfway has none
            call.finish()

    def _relay(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        feed = self._call.feed
        try:
            for chunk in chunks:
                feed(chunk)
                yield chunk
        finally:
            self._call.finish()


class AsyncChunks(Tap):
    """Not a generator, which would be one more for the host's event loop to finalise when a stream is abandoned."""

    def __aiter__(self) -> "AsyncChunks":
        return self

    async def __anext__(self) -> Any:
        try:
            chunk = await anext(self._stream)
        except BaseException:
            self._call.finish()
            raise
        self._call.feed(chunk[0] if isinstance(chunk, tuple) else chunk)  # aiohttp's `iter_chunks` adds a flag
        return chunk


class _ContentChunks(AsyncChunks):
    """The host may drop one iterator and read on with another, so the call lasts as long as the content."""

    def __init__(self, chunks: Any, content: "ContentTap") -> None:
        super().__init__(chunks, content._call)
        self._content = content

    def __del__(self) -> None:
        pass


class ContentTap(Tap):
    """Stands for the `content` of aiohttp's response."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """aiohttp checks it when the host passes the content on as a body."""
        return type(self._stream)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _ContentChunks(aiter(self._stream), self)

    def iter_chunks(self) -> AsyncIterator[Any]:
        return _ContentChunks(self._stream.iter_chunks(), self)

    def iter_chunked(self, n: int) -> AsyncIterator[bytes]:
        return _ContentChunks(self._stream.iter_chunked(n), self)

    def iter_any(self) -> AsyncIterator[bytes]:
        return _ContentChunks(self._stream.iter_any(), self)

    async def read(self, *args: Any, **options: Any) -> bytes:
        return self._saw(await self._stream.read(*args, **options))

    async def readline(self, **options: Any) -> bytes:
        return self._saw(await self._stream.readline(**options))

    async def readuntil(self, *args: Any, **options: Any) -> bytes:
        return self._saw(await self._stream.readuntil(*args, **options))

    async def readexactly(self, n: int) -> bytes:
        return self._saw(await self._stream.readexactly(n))

    async def readany(self) -> bytes:
        return self._saw(await self._stream.readany())

    async def readchunk(self) -> tuple[bytes, bool]:
        chunk, is_whole = await self._stream.readchunk()
        return self._saw(chunk), is_whole

    def read_nowait(self, n: int = -1) -> bytes:
        return self._saw(self._stream.read_nowait(n))

    def _saw(self, chunk: bytes) -> bytes:
        self._call.feed(chunk)
        if self._stream.at_eof():
            self._call.finish()
        return chunk

    def exception(self) -> Any:
        """aiohttp asks on release, and says no more to content that has failed."""
        if (error := self._stream.exception()) is not None:
            self._call.finish()
        return error

    def set_exception(self, *args: Any) -> None:
        """How aiohttp tells the content that its response was released."""
        self._call.finish()
        self._stream.set_exception(*args)
