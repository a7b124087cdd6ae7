"""Replays stored traffic through the model of the cache, as it was and as it would have been with a remedy."""
