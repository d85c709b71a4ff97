"""A radix tree of token ids, with a root for each salt. Tokens are compared as bytes, never hashed.

Edges are whole blocks of tokens, except for a *tail*: a last edge of less than one block.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

TOKEN = 4  # bytes: an int32
E = TypeVar("E")


class Node(Generic[E]):
    __slots__ = ("children", "edge", "end", "entries", "entry", "parent", "pins", "tails")

    def __init__(self, parent: Node[E] | None, edge: bytes, end: int) -> None:
        self.parent = parent
        self.edge = edge  # the tokens since its parent; of a root, the salt
        self.end = end  # tokens since the root
        self.children: dict[bytes, Node[E]] = {}  # by their first block
        self.tails: dict[bytes, Node[E]] = {}  # by their edge
        self.entry: E | None = None
        self.entries = 0  # here and below
        self.pins = 0  # reasons to keep it, other than an entry

    def upwards(self) -> Iterator[Node[E]]:
        """Itself, and then its ancestors."""
        node: Node[E] | None = self
        while node is not None:
            yield node
            node = node.parent

    def any_entry(self) -> E | None:
        """One that is here or below, from the newest branch that has one."""
        node = self
        while node.entries and node.entry is None:
            below = (n for nodes in (node.children, node.tails) for n in reversed(nodes.values()))
            node = next(child for child in below if child.entries)
        return node.entry


class Tree(Generic[E]):
    def __init__(self, block: int) -> None:
        self.block = block
        self._block_bytes = block * TOKEN
        self.roots: dict[bytes, Node[E]] = {}

    def find(self, salt: bytes, tokens: bytes) -> tuple[Node[E] | None, int]:
        """The node whose edge holds the last whole block that matches, and the tokens so far."""
        node, size = self.roots.get(salt), self._block_bytes
        while node is not None:
            at = node.end * TOKEN
            child = node.children.get(tokens[at : at + size])
            if child is None:
                return node, node.end
            if not tokens.startswith(child.edge, at):
                return child, node.end + self._common_blocks(child.edge, tokens, at) * self.block
            node = child
        return None, 0

    def find_tail(self, node: Node[E], tokens: bytes) -> Node[E] | None:
        """The longest tail of a matched node that the tokens go on with."""
        at = node.end * TOKEN
        for size in range(self._block_bytes - TOKEN, 0, -TOKEN) if node.tails else ():
            if (tail := node.tails.get(tokens[at : at + size])) is not None:
                return tail
        return None

    def insert(self, salt: bytes, tokens: bytes) -> Node[E]:
        """The node that ends with these tokens. Pin it or give it an entry."""
        node, matched = self.find(salt, tokens)
        if node is None:
            node = self.roots[salt] = Node(None, salt, 0)
        node = self.node_at(node, matched)
        whole = len(tokens) - len(tokens) % self._block_bytes
        if edge := tokens[matched * TOKEN : whole]:
            parent, node = node, Node(node, edge, whole // TOKEN)
            parent.children[edge[: self._block_bytes]] = node
        if edge := tokens[whole:]:
            node = node.tails.setdefault(edge, Node(node, edge, len(tokens) // TOKEN))
        return node

    def node_at(self, node: Node[E], length: int) -> Node[E]:
        """The node that ends after `length` tokens, whole blocks, of the path to this one."""
        while node.parent is not None and node.parent.end >= length:
            node = node.parent
        if node.end == length or (parent := node.parent) is None:
            return node
        cut = (length - parent.end) * TOKEN
        upper = Node(parent, node.edge[:cut], length)
        upper.entries = node.entries
        parent.children[node.edge[: self._block_bytes]] = upper
        node.parent, node.edge = upper, node.edge[cut:]
        upper.children[node.edge[: self._block_bytes]] = node
        return upper

    def set_entry(self, node: Node[E], entry: E | None) -> None:
        change = (entry is not None) - (node.entry is not None)
        node.entry = entry
        for each in node.upwards():
            each.entries += change
        self._prune(node)

    def unpin(self, node: Node[E]) -> None:
        node.pins -= 1
        self._prune(node)

    def _prune(self, node: Node[E]) -> None:
        """Remove what leads nowhere, and join an edge to its only continuation."""
        while node.entry is None and not (node.pins or node.tails or len(node.children) > 1):
            parent, key = node.parent, node.edge[: self._block_bytes]
            if parent is None:
                if not node.children:
                    del self.roots[node.edge]
                return
            if node.children:
                [child] = node.children.values()
                child.parent, child.edge = parent, node.edge + child.edge
                parent.children[key] = child
                return
            del (parent.children if len(key) == self._block_bytes else parent.tails)[key]
            node = parent

    def _common_blocks(self, edge: bytes, tokens: bytes, at: int) -> int:
        count = min(len(edge), len(tokens) - at) // TOKEN
        differ = np.frombuffer(edge, np.int32, count) != np.frombuffer(tokens, np.int32, count, at)
        return (int(differ.argmax()) if differ.any() else count) // self.block
