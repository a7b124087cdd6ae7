"""Two one-shot jobs beside the agent. Each has long instructions that never change, and a customer's message."""

from typing import Any

from breakwatch.demo.provider import Provider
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
_REPLIES = "You are the reply drafter of a web shop. Write a short, warm answer that a person can send.\n" + "".join(
    f"\nIf {meaning}, open by saying what we will do about it and by when. Promise nothing that the {queue} team has "
    f"not confirmed. Quote the order's number, give one next step, and close by naming the {queue} team, so that the "
    f"customer knows who will write next. Keep an answer about {queue} under eighty words.\n"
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


def sort_message(provider: Provider, number: int, *, is_mended: bool) -> None:
    content = [_text(f"Message {number}: {_MESSAGES[number % len(_MESSAGES)]}"), _text(_RUBRIC, is_marked=True)]
    messages = [{"role": "user", "content": content[:: -1 if is_mended else 1]}]
    provider.answer({"model": MODEL, "max_tokens": 10, "messages": messages}, output_tokens=4, wait=20)


def draft_reply(provider: Provider, number: int) -> None:
    orders = "".join(
        f"Order {number}{order:02}: two items, paid by card, sent by parcel post.\n" for order in range(60)
    )
    messages = [{"role": "user", "content": [_text(f"{_MESSAGES[number % len(_MESSAGES)]}\n{orders}")]}]
    request = {"model": MODEL, "max_tokens": 500, "system": [_text(_REPLIES, is_marked=True)], "messages": messages}
    provider.answer(request, output_tokens=350, wait=25)


def _text(text: str, *, is_marked: bool = False) -> dict[str, Any]:
    return {"type": "text", "text": text} | ({"cache_control": {"type": "ephemeral"}} if is_marked else {})
