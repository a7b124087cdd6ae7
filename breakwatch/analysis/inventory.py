"""What a store holds, and what it is missing."""

import math
from typing import NamedTuple

from breakwatch import storage
from breakwatch.analysis.store import Store
from breakwatch.core.settings import Settings
from breakwatch.storage import Gap, NoStore, Totals


class Inventory(NamedTuple):
    name: str
    size: int | None  # in bytes. None if the store has not been created
    cap_mb: float | None
    content: str
    totals: Totals
    conversations: int
    gaps: list[Gap]
    format: str | None
    emptied: int  # turns whose content the size cap has taken


def inventory_of(store: Store, chosen: Settings) -> Inventory:
    """For a store that has not been created, the settings say what it will be."""
    queries, database = store.queries, store.database
    try:
        with store.snapshot():
            totals, gaps = Totals.of(queries.totals_by("status").values()), queries.gaps()
            conversations, size = queries.conversation_count(), database.size()
            content, max_mb, emptied = queries.latest_content(), storage.cap_of(database), queries.emptied()
    except NoStore:
        totals, gaps = Totals(), storage.interruptions(database.location)
        conversations, size, emptied = 0, None, 0
        content, max_mb = None, chosen.max_store_mb or storage.DEFAULT_CAP_MB
    cap_mb = None if max_mb == math.inf else max_mb
    content = content or chosen.content_mode
    return Inventory(
        database.name, size, cap_mb, content, totals, conversations, gaps, database.revision_found, emptied
    )
