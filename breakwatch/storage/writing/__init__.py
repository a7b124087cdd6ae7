"""Adds turns, judges them again, and removes them."""
