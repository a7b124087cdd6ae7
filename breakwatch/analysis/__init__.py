"""Answers that take more than one turn: causes ranked, timelines, prefix variants and plans."""
