"""Turns traffic into exchanges: client hooks, the proxy and log readers."""
