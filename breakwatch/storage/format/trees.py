"""A list of item keys as a Merkle tree that is cut by content. Like `encodings`, its recipe may never change."""

import re
from bisect import bisect_left
from typing import NamedTuple

from xxhash import xxh3_128_digest

from breakwatch.detector import DIGEST_BYTES

# Over the keys' first bytes: one in six ends its node. At least two to a node, or equal items would never shrink.
_NODE = re.compile(rb"(?s).[^\x00-\x29]*[\x00-\x29]?")
_MAX_NODE_BYTES = 48 * DIGEST_BYTES
_NODE_SEED = 2
_CHANGING_BYTES = 8 * DIGEST_BYTES  # a conversation's next request may differ in its last few messages


class _Level(NamedTuple):
    """Where the content cut it: in the level below, and in its own keys. Both count bytes, and start with 0."""

    cuts: list[int]
    ends: list[int]
    keys: bytes


class Tree(NamedTuple):
    leaves: bytes
    levels: list[_Level]  # the lowest first

    @property
    def root(self) -> bytes:
        return self.levels[-1].keys if self.levels else self.leaves

    def bytes_shared_with(self, leaves: bytes) -> int:
        """At the start of both. 0 if they differ before the last few."""
        shared = max(0, len(self.leaves) - _CHANGING_BYTES)
        return shared if leaves.startswith(self.leaves[:shared]) else 0


NO_TREE = Tree(b"", [])


def tree_of(leaves: bytes, earlier: Tree = NO_TREE) -> tuple[Tree, dict[bytes, bytes]]:
    """Also its nodes by hash, but for those that it takes over from an earlier tree which began alike."""
    levels: list[_Level] = []
    nodes: dict[bytes, bytes] = {}
    below, shared = leaves, earlier.bytes_shared_with(leaves)
    while len(below) != DIGEST_BYTES:
        cuts, ends, keys = earlier.levels[len(levels)] if len(levels) < len(earlier.levels) else ([0], [0], b"")
        kept = max(1, bisect_left(cuts, shared))  # a node that ends with the shared part may go on now
        cuts, ends = cuts[:kept], ends[:kept]
        shared, new = ends[-1], []
        for match in _NODE.findall(below[cuts[-1] :: DIGEST_BYTES]) or [b""]:
            start, end = cuts[-1], cuts[-1] + len(match) * DIGEST_BYTES
            for at in range(start, end or 1, _MAX_NODE_BYTES):
                node = below[at : min(end, at + _MAX_NODE_BYTES)]
                new.append(key := xxh3_128_digest(node, _NODE_SEED))
                nodes[key] = node
            cuts.append(end)
            ends.append(shared + len(new) * DIGEST_BYTES)
        below = keys[:shared] + b"".join(new)
        levels.append(_Level(cuts, ends, below))
    return Tree(leaves, levels), nodes
