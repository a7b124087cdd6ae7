"""What a turn could have read, what it did read, and what each fault cost. Every turn takes the same path.

bases/        measure what an earlier request offers: the parent, a sibling in the workload, or only their figures
differences   lists what stands between the turn and that offer: content, settings, route, markers and time
attribution   drops the differences that the figures clear, and finds what the others leave unexplained
charges       shares the loss out, by what undoing each difference would save
leftovers     names the unexplained rest, from a table of providers' quirks
judgement     makes the verdict, and says what to remember
"""
