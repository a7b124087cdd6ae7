"""The edits that give one workload its cheapest bill. Every figure is the difference between two simulations.

replay     simulates the traffic with any set of edits, and holds it against the provider's figures
search     chooses the edits and the markers
change     finds where the traffic last changed, and what of it is ordinary
outline    shows a request before and after a step
steps      what a plan is, and `Planner`, which makes one
short_runs chooses a few requests on which a real endpoint can show what the steps save
"""
