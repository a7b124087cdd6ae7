"""Carries calls from the threads of a running host to the store, and verdicts out to its listeners."""
