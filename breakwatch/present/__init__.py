"""Formats answers as text, for the commands, the dashboard and test failures alike. It decides nothing."""
