"""Why a store could not be used. Each message names the store and the cause, and holds no prompt or password."""


class StoreError(Exception):
    pass


class StoreBusy(StoreError):
    """Another writer held the lock for too long."""


class StoreConflict(StoreBusy):
    """Another writer changed what this one had read, so its writes were refused. It should read again."""


class StoreUnreachable(StoreError):
    """The connection to a server failed."""


class RowRefused(StoreError):
    """The store works, and will not take one of the rows."""


class NoStore(StoreError):
    """Nothing has been recorded there yet."""


class OlderStore(StoreError):
    """It must be migrated first, which this process may not do."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name}: this store has an older format. Its owner can upgrade it with `breakwatch upgrade`, "
            "after which hosts on an older breakwatch cannot record into it"
        )
