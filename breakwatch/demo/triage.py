"""A one-shot job beside the agent: it sorts customers' messages into queues, by a long rubric that never changes."""

from typing import Any

import httpx2

from breakwatch.demo.provider import URL
from breakwatch.demo.workplace import MODEL

_QUEUES = {
    "delivery": "a parcel is late, lost, damaged or at the wrong address",
    "refunds": "the customer wants money back, or a refund has not arrived",
    "invoices": "an invoice is missing, wrong, or needed in another name",
    "payments": "a card was refused or charged twice",
    "stock": "an item is sold out, or the customer asks when it will return",
    "accounts": "the customer cannot sign in, or wants their data changed or erased",
    "coupons": "a code is refused, or a discount is smaller than promised",
    "returns": "the customer wants to send something back or to exchange it",
    "warranty": "an item broke after some weeks of use",
    "wholesale": "a business asks for prices, terms or a large order",
    "safety": "an item has hurt somebody or could do so",
    "gifts": "a gift card or a wrapped order has gone wrong",
    "sizes": "the customer asks whether an item will fit",
    "fraud": "somebody else has used the customer's account or card",
    "press": "a journalist or a reviewer asks for a comment or a sample",
    "praise": "the customer is pleased and asks for nothing",
}
_RUBRIC = "Sort the customer's message into one support queue, and answer with the queue's name.\n" + "".join(
    f"\nChoose {queue} when {meaning}. If the message fits {queue} and another queue as well, go by what the customer "
    f"asks us to do, and not by what they describe. A message for {queue} is urgent if it names a deadline, or if the "
    f"customer has written about {queue} before. Never choose {queue} for the tone of a message alone.\n"
    for queue, meaning in _QUEUES.items()
)
_MESSAGES = (
    "My parcel was due on Monday and the tracking page has not moved since.",
    "You charged my card twice for one order of candles.",
    "Could I have last month's invoice again, made out to my company?",
    "The kettle stopped heating after five weeks.",
    "The code from your newsletter is refused at the checkout.",
    "I cannot sign in since I changed my phone number.",
    "Will the large rain jacket fit over a winter coat?",
    "We would like a price for two hundred mugs with our logo.",
    "The lamp is lovely. Thank you for packing it so well.",
    "I returned the boots a month ago and have had no refund.",
    "The gift card that I was sent shows a balance of nothing.",
    "When will the blue teapot be back?",
)


def sort_messages(client: httpx2.Client, *, is_mended: bool) -> None:
    for message in _MESSAGES:
        content: list[dict[str, Any]] = [_text(f"Message: {message}"), _text(_RUBRIC)]
        content[1]["cache_control"] = {"type": "ephemeral"}
        if is_mended:
            content.reverse()
        client.post(URL, json={"model": MODEL, "max_tokens": 10, "messages": [{"role": "user", "content": content}]})


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
