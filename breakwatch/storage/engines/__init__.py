"""Connections to SQLite and PostgreSQL, and how statements reach them."""
