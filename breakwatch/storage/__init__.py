"""Turns, their content and their totals, in SQLite or PostgreSQL through SQLAlchemy Core."""
