"""Reads recorded traffic, and writes the exchange log."""

from breakwatch.sources.files.agents.folders import Found, agent_folders, transcripts_in
from breakwatch.sources.files.batches import RESULTS_START, Results
from breakwatch.sources.files.entry import BadEntry, Logged, Problem
from breakwatch.sources.files.growing import GrowingFile
from breakwatch.sources.files.jsonl import line_of
from breakwatch.sources.files.recording import Recording, files_in, head_of, is_transcript
from breakwatch.sources.files.traces.calls import Traces

__all__ = [
    "RESULTS_START",
    "BadEntry",
    "Found",
    "GrowingFile",
    "Logged",
    "Problem",
    "Recording",
    "Results",
    "Traces",
    "agent_folders",
    "files_in",
    "head_of",
    "is_transcript",
    "line_of",
    "transcripts_in",
]
