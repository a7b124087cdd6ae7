"""Reads recorded traffic, and writes the exchange log."""

from breakwatch.sources.files.entry import Logged, Problem
from breakwatch.sources.files.jsonl import line_of
from breakwatch.sources.files.recording import Recording, files_in

__all__ = ["Logged", "Problem", "Recording", "files_in", "line_of"]
