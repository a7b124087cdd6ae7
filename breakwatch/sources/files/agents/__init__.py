"""Coding agents' own records of their sessions."""
