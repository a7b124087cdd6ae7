"""For each workload, the cheapest bill that known changes reach, and the steps to it. Every claim is a replay.

sampling   the traffic that a workload's plan rests on
places     where a marker could go
search     chooses the remedies and the markers
wording    says each step as the provider's request spells it
planner    `plans_of`, which does all that for a store
kept       keeps the result while the traffic stays the same
"""
