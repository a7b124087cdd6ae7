"""Says how one request used the provider's cache, given the earlier ones. It has no I/O, clock, thread or SQL.

Read it in this order:

    blocks      what a prompt is here: blocks, items, positions and estimates
    hashes      the hashes that stand for text
    cache       the model of a provider's cache
    parse/      `Parser` makes a `Turn` of an exchange. Its `Layout` puts the blocks in cache order
    history     what may be asked about earlier turns
    diff/       names what changed between two prompts
    lineage/    finds the turn's parent: the earlier request that it continues
    workloads/  for a turn with no parent: finds the requests that its template made, and their fixed text
    placement   puts a turn in its thread and its workload, with those two
    judging/    `judge`, in `judgement`, uses all of those to give a `Judgement`

Some more terms. A *turn* is a request and its reply. The *setup* is the tools and the leading system text, and
the *messages* are everything after it. A *section* is a tool, or a stretch of a block's text under one heading or tag.
The *boundary* is the string `BOUNDARY`, by which a user divides static system text from dynamic.
"""

from breakwatch.detector.cache import Breakpoint, Entry, Prefix, SimulatedCache
from breakwatch.detector.judging.costs import Bill, price_of
from breakwatch.detector.judging.judgement import Judgement, judge
from breakwatch.detector.memos import memo
from breakwatch.detector.prompts.blocks import Block, Field, Item, Run
from breakwatch.detector.prompts.diff.changes import Change, PlacedSection, hunks, sections_at, tool_name
from breakwatch.detector.prompts.diff.patterns import common_ends
from breakwatch.detector.prompts.diff.setup import setup_changes
from breakwatch.detector.prompts.diff.turns import differences
from breakwatch.detector.prompts.hashes import DIGEST_BYTES, key_of
from breakwatch.detector.prompts.history import History
from breakwatch.detector.prompts.lineage.by_ids import session_key
from breakwatch.detector.prompts.lineage.keys import response_identity, response_key
from breakwatch.detector.prompts.lineage.same_call import SAME_CALL_SECONDS, is_same_call, same_call_keys, shows_more
from breakwatch.detector.prompts.parse.context import Context
from breakwatch.detector.prompts.parse.layout import Layout
from breakwatch.detector.prompts.parse.parser import Parsed, Parser, label_key
from breakwatch.detector.prompts.parse.pieces import Pieces, is_cut
from breakwatch.detector.prompts.parse.sections import Content, Outline, Section, Sections, Source, outline_of
from breakwatch.detector.prompts.parse.shapes import volatile_in
from breakwatch.detector.prompts.parse.texts import Texts
from breakwatch.detector.prompts.parse.tokens import estimate_tokens
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.placement import first_lookups
from breakwatch.detector.prompts.workloads.membership import RECENT_OPENINGS, members_key
from breakwatch.detector.prompts.workloads.opening import Opening, Stretch
from breakwatch.detector.prompts.workloads.own_text import OwnText
from breakwatch.detector.prompts.workloads.templates import in_a_row

__all__ = [
    "DIGEST_BYTES",
    "RECENT_OPENINGS",
    "SAME_CALL_SECONDS",
    "Bill",
    "Block",
    "Breakpoint",
    "Change",
    "Content",
    "Context",
    "Entry",
    "Field",
    "History",
    "Item",
    "Judgement",
    "Layout",
    "Opening",
    "Outline",
    "OwnText",
    "Parsed",
    "Parser",
    "Pieces",
    "PlacedSection",
    "Prefix",
    "Run",
    "Section",
    "Sections",
    "SimulatedCache",
    "Source",
    "Stretch",
    "Texts",
    "Turn",
    "common_ends",
    "differences",
    "estimate_tokens",
    "first_lookups",
    "hunks",
    "in_a_row",
    "is_cut",
    "is_same_call",
    "judge",
    "key_of",
    "label_key",
    "members_key",
    "memo",
    "outline_of",
    "price_of",
    "response_identity",
    "response_key",
    "same_call_keys",
    "sections_at",
    "session_key",
    "setup_changes",
    "shows_more",
    "tool_name",
    "volatile_in",
]
