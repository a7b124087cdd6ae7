"""A service that makes one model call for each request or task, in the forms that servers load."""

import os

import httpx2

import breakwatch
from tests.support.chat import Chat

breakwatch.install()


def ask():
    body = Chat().ask().body()
    with httpx2.Client(verify=False) as client:
        return client.post(os.environ["PROVIDER_URL"] + "/v1/messages", json=body).content


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [ask()]


async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": ask()})


if folder := os.environ.get("BROKER_FOLDER"):
    from celery import Celery

    places = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), folder)
    app = Celery(broker="filesystem://", broker_transport_options={**places, "polling_interval": 0.05})
    app.conf.worker_prefetch_multiplier = 100
    task = app.task(name="ask")(ask)
