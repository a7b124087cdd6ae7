"""A watched client behaves as a bare one when it is copied, dropped, mocked or subclassed."""

import asyncio
import copy
import functools
import gc
import inspect
import itertools
import pickle
import weakref
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import aiohttp
import anthropic
import boto3
import botocore.endpoint
import httpx
import httpx2
import pytest
import requests

import breakwatch
from breakwatch.sources.live import patch
from tests.support.chat import MODELS, Chat
from tests.support.hosts import billed, claude, converse, figures, recorded

BODY = Chat().ask().body()
AWS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
SYNC = [httpx.Client, httpx2.Client, requests.Session]
METHODS = {
    **dict.fromkeys([*SYNC, httpx.AsyncClient, httpx2.AsyncClient], "send"),
    aiohttp.ClientSession: "_request",
    botocore.endpoint.Endpoint: "_send",
}


def name_of(kind):
    return f"{kind.__module__}.{kind.__name__}"


@pytest.fixture(autouse=True)
def bare_classes():
    """As in a process that has wrapped nothing yet."""
    for seam in patch._seams.values():
        seam._is_kept = False
        seam.take_off()


def post(client, provider):
    return client.post(f"{provider.url}/v1/messages", json=BODY)


class Host:
    """One client of any kind. `sender` is the object that has the hooked method."""

    def __init__(self, kind, provider):
        self.provider, self.is_boto = provider, kind is botocore.endpoint.Endpoint
        self.client = boto3.client("bedrock-runtime", endpoint_url=provider.url, **AWS) if self.is_boto else kind()
        self.sender = self.client._endpoint if self.is_boto else self.client

    async def ask(self):
        if self.is_boto:
            self.client.converse(modelId=MODELS["converse"], **Chat().ask().body("converse"))
        elif inspect.isawaitable(response := post(self.client, self.provider)):
            response = await response
            await (response.aread() if hasattr(response, "aread") else response.read())

    async def close(self):
        if inspect.isawaitable(closed := (getattr(self.client, "aclose", None) or self.client.close)()):
            await closed


class Answered(BaseException):
    """Raised by a mock, and not retried by any client."""


@pytest.mark.parametrize("kind", [httpx.Client, httpx2.Client], ids=name_of)
def test_a_copy_sends_its_own_credentials_and_is_recorded_after_the_original_has_gone(provider, kind):
    first = breakwatch.wrap(kind(auth=("first", "")))
    second = copy.copy(first)
    second.auth = "second", ""
    del first
    post(second, provider)
    post(breakwatch.unwrap(second), provider)
    assert dict(provider.received[0].headers)["Authorization"] == "Basic c2Vjb25kOg=="
    assert figures(recorded()) == billed(provider)[:1]


def reply(request):
    return httpx2.Response(200, json={"said": request.headers["x-tenant"]})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda client: pickle.loads(pickle.dumps(client))])
def test_deep_copies_and_pickles_are_independent(provider, duplicate):
    session = duplicate(breakwatch.wrap(requests.Session()))
    session.headers["x-tenant"] = "second"
    post(session, provider)
    assert dict(provider.received[0].headers)["x-tenant"] == "second"
    client = breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(reply), headers={"x-tenant": "first"}))
    client.cookies.jar._cookies_lock = None  # the one part of a bare client that cannot be copied
    second = duplicate(client)
    second.cookies.jar._cookies_lock = httpx2.Cookies().jar._cookies_lock
    second.headers["x-tenant"] = "second"
    assert second.get(provider.url).json() == {"said": "second"}


@pytest.mark.parametrize("duplicate", [copy.copy, anthropic.Anthropic.copy, anthropic.Anthropic.with_options])
def test_an_sdks_copy_sends_its_own_key(provider, duplicate):
    first = breakwatch.wrap(claude(provider, api_key="first"))
    second = duplicate(first)
    second.api_key = "second"
    converse(second, 1)
    converse(first, 1)
    keys = [dict(sent.headers)["Authorization"] for sent in provider.received]
    assert (keys, len(recorded())) == (["Bearer second", "Bearer first"], 2)


def test_a_temporary_client_lives_as_long_as_its_call(provider):
    request = httpx2.Request("POST", f"{provider.url}/v1/messages", json=BODY, headers={"connection": "close"})
    assert asyncio.run(breakwatch.wrap(httpx2.AsyncClient()).send(request)).status_code == 200
    send = breakwatch.wrap(httpx2.Client()).send
    assert (send(request).status_code, len(recorded())) == (200, 2)


@pytest.mark.parametrize("kind", SYNC, ids=name_of)
def test_a_dropped_client_is_freed_without_the_collector(provider, kind):
    gc.disable()
    try:
        with breakwatch.wrap(kind()) as client:
            post(client, provider)
        reference = weakref.ref(client)
        del client
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("how", ["wrap", "install"])
@pytest.mark.parametrize("is_mocked_first", [True, False], ids=["mock first", "mock last"])
@pytest.mark.parametrize("autospec", [None, True], ids=["plain", "autospec"])
@pytest.mark.parametrize("on", ["class", "instance"])
@pytest.mark.parametrize("kind", METHODS, ids=name_of)
def test_a_mock_gets_the_bare_arguments_and_recording_goes_on_after_it(
    provider, kind, on, autospec, is_mocked_first, how
):
    async def mocked_call(host, watch):
        owner, name = kind if on == "class" else host.sender, METHODS[kind]
        if not is_mocked_first:
            watch()
        with mock.patch.object(owner, name, autospec=autospec, side_effect=Answered) as stand_in:
            if is_mocked_first:
                watch()
            assert getattr(owner, name) is stand_in
            with pytest.raises(Answered):
                await host.ask()
        [call] = stand_in.call_args_list
        return [type(argument) for argument in call.args], sorted(call.kwargs)

    async def main():
        host = Host(kind, provider)
        bare = await mocked_call(host, lambda: None)
        watch = breakwatch.install if how == "install" else functools.partial(breakwatch.wrap, host.client)
        assert await mocked_call(host, watch) == bare
        await host.ask()
        await host.close()

    asyncio.run(main())
    assert figures(recorded()) == billed(provider) != []
    assert "__getattribute__" not in vars(kind)


@pytest.mark.parametrize("is_traced_first", [True, False], ids=["tracer first", "tracer last"])
@pytest.mark.parametrize("kind", METHODS, ids=name_of)
def test_a_tracer_on_the_class_sees_each_call_and_can_be_taken_off(provider, kind, is_traced_first):
    name, traced = METHODS[kind], []

    async def main():
        host = Host(kind, provider)
        if not is_traced_first:
            breakwatch.wrap(host.client)
        original = getattr(kind, name)

        @functools.wraps(original)
        def tracer(sender, *args, **options):
            traced.append(sender)
            return original(sender, *args, **options)

        with mock.patch.object(kind, name, tracer):
            breakwatch.wrap(host.client)
            breakwatch.install()
            await host.ask()
            breakwatch.uninstall()
            assert getattr(kind, name) is tracer
        await host.ask()
        await host.close()
        assert traced == [host.sender]

    asyncio.run(main())
    assert (figures(recorded()), len(provider.received)) == (billed(provider), 2)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("way", ["super", "another client"])
@pytest.mark.parametrize("kind", SYNC, ids=name_of)
def test_a_subclass_keeps_its_override_and_is_recorded_once(provider, kind, way, is_traced):
    class Signing(kind):
        __hash__ = None

        def send(self, request, **options):
            request.headers["x-signed"] = "yes"
            return (super() if way == "super" else kind()).send(request, **options)

    with ExitStack() as stack:
        if is_traced:
            original = kind.send
            stack.enter_context(mock.patch.object(kind, "send", lambda *args, **options: original(*args, **options)))
        client = breakwatch.wrap(Signing())
        post(client, provider)
        post(Signing(), provider)
    assert type(client) is Signing
    assert [dict(sent.headers)["x-signed"] for sent in provider.received] == ["yes", "yes"]
    assert figures(recorded()) == billed(provider)[:1]


@pytest.mark.parametrize("kind", [httpx2.Client, requests.Session], ids=name_of)
def test_wrap_install_and_their_undoing_in_any_order(provider, kind):
    expected = []
    for order in itertools.permutations(["wrap", "unwrap", "install", "uninstall"]):
        client, is_on = kind(), SimpleNamespace(wrap=False, install=False)
        for step in order:
            getattr(breakwatch, step)(*([client] if "wrap" in step else []))
            setattr(is_on, step.removeprefix("un"), not step.startswith("un"))
            with breakwatch.conversation(name := f"{step} in {order}"):
                post(client, provider)
            expected += [name] if is_on.wrap or is_on.install else []
        breakwatch.uninstall()
        client.close()
    assert [verdict["conversation"] for verdict in recorded()] == expected


@pytest.mark.parametrize("is_class_hooked", [False, True])
@pytest.mark.parametrize("kind", METHODS, ids=name_of)
def test_a_method_that_the_host_set_on_the_object_is_recorded_once(provider, kind, is_class_hooked):
    async def main():
        host, name = Host(kind, provider), METHODS[kind]
        if is_class_hooked:
            breakwatch.unwrap(breakwatch.wrap(host.client))
        vars(host.sender)[name] = functools.partial(getattr(host.sender, name))
        breakwatch.wrap(breakwatch.wrap(host.client))
        await host.ask()
        breakwatch.unwrap(host.client)
        await host.ask()
        await host.close()

    asyncio.run(main())
    assert (figures(recorded()), len(provider.received)) == (billed(provider)[:1], 2)


def test_a_mock_in_place_of_a_librarys_class_does_not_hide_real_clients(provider):
    with mock.patch("httpx2.AsyncClient"):
        post(breakwatch.wrap(httpx2.Client()), provider)
    assert len(recorded()) == 1


def test_a_mock_of_the_whole_client_is_given_back_untouched():
    for client in (mock.MagicMock(), mock.create_autospec(httpx2.Client, instance=True)):
        assert breakwatch.unwrap(breakwatch.wrap(client)) is client
        assert client.mock_calls == []
