"""Finds the line of a project's source or templates that wrote a prompt's text."""
