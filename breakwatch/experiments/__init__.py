"""Settles what watching cannot, by sending requests to the endpoint that the user names.

spending  the most that a request can cost, and the user's limits
target    writes requests for the endpoint, and reads and fits its answers
sending   the one place that calls a provider
probes    designs requests of filler text that show how an endpoint caches
plans     prepares a few of a workload's requests, as recorded and as mended
results   holds what those saved against what was promised
"""
