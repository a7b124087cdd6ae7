"""From an exchange to a turn: blocks, their order in the cache, and the sections of their text."""
