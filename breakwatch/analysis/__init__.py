"""Answers that take more than one turn. It decides, and neither parses options nor prints.

`report` makes the one `Report` from these, each of which builds on those above it:

    store, scopes    a store, and the part of it that a user names
    workloads        templates and names
    causes           what each cause cost, whether it is gone, and its evidence
    planning/, steps each workload's plan, and the steps of them all
    losses           what the endpoints' traits account for
    bill             the bill by any keys, and over time
    change           what moved the bill between two bodies of traffic
    rise, delivered  when spend rose, and what a fix has saved
    problems         each thing to mend, once

The other reports have a module each: `comparison`, `conversations`, `cost_gate`, `gate`, `prefixes`, `timeline` and
`whatif`. `recordings` judges files for them, and `source/` finds the line of code that wrote a text.
"""
