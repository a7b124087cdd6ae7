"""Watches a running program: hooks on its HTTP clients, or a proxy in front of its provider."""

from pathlib import Path

from breakwatch.sources.live.call import QUEUE_FULL, Call
from breakwatch.sources.live.clients import Installation, unwrap, wrap
from breakwatch.sources.live.unseen import unseen_clients

__all__ = ["BOOT_FOLDER", "QUEUE_FULL", "Call", "Installation", "unseen_clients", "unwrap", "wrap"]

BOOT_FOLDER = Path(__file__).with_name("boot")  # first on PYTHONPATH, it makes every Python program record
