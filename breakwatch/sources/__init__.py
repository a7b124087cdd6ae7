"""Turns traffic into exchanges: `live` hooks HTTP clients and runs the proxy, and `files` reads recordings."""
