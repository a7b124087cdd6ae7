"""Settles what watching cannot, by sending requests to the endpoint that the user names. It writes to no store.

sending   the one place that calls a provider, within a limit on what it spends
plans     prepares a few of a workload's requests, as recorded and as mended
results   holds what those saved against what was promised
probes    designs requests of filler text that show how an endpoint caches
"""
