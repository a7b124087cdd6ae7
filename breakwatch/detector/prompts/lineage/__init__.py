"""Which earlier turn a turn should be compared with."""
