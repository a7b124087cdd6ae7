"""Reads recorded traffic, and writes the exchange log."""

from breakwatch.sources.files.batches import RESULTS_START, Results
from breakwatch.sources.files.entry import Logged, Problem
from breakwatch.sources.files.jsonl import line_of
from breakwatch.sources.files.recording import Recording, files_in, head_of

__all__ = ["RESULTS_START", "Logged", "Problem", "Recording", "Results", "files_in", "head_of", "line_of"]
