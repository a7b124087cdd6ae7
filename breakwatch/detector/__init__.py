"""Exchange + history -> verdict. Pure: no I/O, clock, thread or SQL."""
