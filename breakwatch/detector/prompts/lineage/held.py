"""History that the server holds: a request names an earlier response or conversation, and sends only what is new."""

from dataclasses import replace

from breakwatch.detector.prompts.blocks import Block, Field, Item
from breakwatch.detector.prompts.hashes import held_reply_digest
from breakwatch.detector.prompts.history import History
from breakwatch.detector.prompts.lineage.keys import conversation_key, response_key
from breakwatch.detector.prompts.lineage.parents import Parent
from breakwatch.detector.prompts.parse.context import Context
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.providers import Kind, Role

_UNKNOWN_REPLY_TOKENS = 50


def held_key(context: Context) -> int:
    return response_key(context.continues) if context.continues else conversation_key(context.conversation or "")


def with_held_history(turn: Turn, history: History) -> tuple[Turn, Parent | None]:
    """The turn with the whole prompt that the model saw, and the parent that it names. Or the turn as it is."""
    context = turn.context
    if not (context.continues or context.conversation):
        return turn, None
    key = held_key(context)
    found = history.filed_under([key]).get(key)
    if found is None or found == turn.id or (parent := history.turn(found)) is None:
        return turn, None
    sent = [field for field in turn.fields if not field.held]
    messages_field = sent[-1].name if sent else ""
    setup = [field for field in parent.fields if field.name != messages_field] if context.inherits_setup else []
    earlier = [item for field in parent.fields if field.name == messages_field for item in field.items]
    held_messages = Field(messages_field, [*earlier, _stand_in_for_reply(parent)], held=True)
    whole = turn.but(fields=[*(replace(field, held=True) for field in setup), *sent[:-1], held_messages, *sent[-1:]])
    return whole, Parent(parent, whole.layout.setup_end + parent.layout.end - parent.layout.setup_end)


def _stand_in_for_reply(parent: Turn) -> Item:
    """The text of a reply is not kept."""
    reply = parent.reply
    digest = held_reply_digest(reply.id, reply.fingerprints)
    return Item.of(digest, (Block(digest, Role.ASSISTANT, Kind.OTHER, reply.usage.output or _UNKNOWN_REPLY_TOKENS),))
