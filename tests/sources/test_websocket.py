"""Responses over WebSocket, with the openai SDK, in the process and through the proxy."""

import asyncio
import json
import threading
from unittest import mock

import openai
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import ClientConnection, connect
from websockets.sync.server import serve

import breakwatch
from tests.support import replies
from tests.support.cache import Cache, Usage
from tests.support.chat import Chat, prose
from tests.support.hosts import recorded
from tests.support.log import CLOCK, blame, statuses, stored, tick
from tests.support.proxy import proxying


class Server:
    def __init__(self):
        self.cache, self.held, self.frames, self.headers = Cache(), {}, [], None

    def handle(self, socket):
        self.headers = socket.request.headers
        for frame in socket:
            self.frames.append(frame)
            if isinstance(frame, bytes):
                socket.send(frame)
                return socket.close(4000, "done")
            for event in self.events_for(json.loads(frame)):
                socket.send(json.dumps(event))
        return None

    def events_for(self, body):
        items = self.held.get(body.get("previous_response_id"), []) + body["input"]
        usage = self.cache.use(body["model"], {**body, "input": items})
        reply = replies.whole(
            "responses",
            len(self.frames),
            body["model"],
            prose(len(items), 40),
            usage if body.get("generate", True) else Usage(0, 0, 0),
        )
        reply["output"] *= body.get("generate", True)
        self.held[reply["id"]] = items + reply["output"]
        return [
            {"type": kind, "sequence_number": 0, "response": reply}
            for kind in ("response.created", "response.completed")
        ]


@pytest.fixture
def server():
    answering = Server()
    with serve(answering.handle, "127.0.0.1", 0) as listening:
        (thread := threading.Thread(target=listening.serve_forever)).start()
        answering.url = f"http://127.0.0.1:{listening.socket.getsockname()[1]}"
        yield answering
        listening.shutdown()
        thread.join()


def frames():
    """A warm-up, two healthy turns, and one with a clock."""
    chat = Chat(messages=["Hello."])
    for turn, clock in enumerate((0, 0, 0, 1)):
        tick(chat, clock)
        more = {"previous_response_id": f"resp_{turn}"} if turn else {"generate": False}
        yield {
            "type": "response.create",
            **chat.body("responses"),
            "input": [{"role": "user", "content": prose(turn)}],
            **more,
        }


def talk(url, watch):
    with watch(openai.OpenAI(base_url=f"{url}/v1", api_key="dummy")) as client, client.responses.connect() as socket:
        for frame in frames():
            socket.send(frame)
            assert [socket.recv().type for _ in range(2)] == ["response.created", "response.completed"]


def talk_in_a_loop(url, watch):
    async def main():
        async with (
            watch(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy")) as client,
            client.responses.connect() as socket,
        ):
            for frame in frames():
                await socket.send(frame)
                assert [(await socket.recv()).type for _ in range(2)] == ["response.created", "response.completed"]

    asyncio.run(main())


def installed(client):
    breakwatch.install()
    return client


def assert_judged_right(verdicts, server):
    assert (statuses(verdicts), blame(verdicts[3])) == (["cold", "hit", "hit", "break"], [CLOCK])
    assert [json.loads(frame) for frame in server.frames] == list(frames())
    assert server.headers["authorization"] == "Bearer dummy"


@pytest.mark.parametrize("program", [talk, talk_in_a_loop])
@pytest.mark.parametrize(
    "watch",
    [breakwatch.wrap, installed, lambda client: breakwatch.wrap(installed(client))],
    ids=["wrap", "install", "both"],
)
def test_in_the_process(server, program, watch):
    program(server.url, watch)
    assert_judged_right(recorded(), server)


def test_a_client_that_is_no_longer_watched(server, db):
    breakwatch.install(), breakwatch.uninstall()
    talk(server.url, lambda client: breakwatch.unwrap(breakwatch.wrap(client)))
    assert breakwatch.flush(30)
    assert (len(server.frames), db.exists()) == (4, False)


def test_through_the_proxy(server):
    with proxying(server.url) as proxy:
        talk(proxy.url, lambda client: client)
    assert_judged_right(stored(), server)


def test_the_proxy_passes_on_binary_frames_and_how_the_socket_closed(server):
    with proxying(server.url) as proxy, connect(f"ws{proxy.url[4:]}/v1/realtime") as socket:
        socket.send(b"\xff\x00")
        assert socket.recv(30) == b"\xff\x00"
        with pytest.raises(ConnectionClosed) as closed:
            socket.recv(30)
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (4000, "done")


def test_an_upstream_with_no_websocket_makes_the_client_fall_back(provider):
    with proxying(provider.url) as proxy, pytest.raises(InvalidStatus, match="426"):
        connect(f"ws{proxy.url[4:]}/v1/responses").__enter__()


def test_a_mock_on_the_sockets_class_is_used_by_an_open_socket(server):
    client, frame = breakwatch.wrap(openai.OpenAI(base_url=f"{server.url}/v1", api_key="dummy")), next(frames())
    with client, client.responses.connect() as socket:
        with mock.patch.object(ClientConnection, "send") as send:
            socket.send(frame)
        socket.send(frame)
        assert [socket.recv().type for _ in range(2)] == ["response.created", "response.completed"]
    assert [json.loads(sent) for sent in send.call_args.args] == [frame]
    assert (len(server.frames), statuses(recorded())) == (1, ["cold"])
