"""The prefix cache: the pages of earlier texts, in a tree by their tokens, for as long as memory allows."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from kilnlm_runtime.bundle.state import SequenceState
from kilnlm_runtime.engine.pool import ALL, Pool
from kilnlm_runtime.engine.slots import Lines


@dataclass(eq=False)
class _Node:
    """One page's tokens, or fewer at the end of a text. No child's tokens are the start of another's."""

    tokens: list[int]
    parent: "_Node | None" = None
    children: list["_Node"] = field(default_factory=list)  # in the order of their tokens
    # By (cache, length of the text). Keys and values serve that length or less, a recurrent state just it.
    places: dict[tuple[int, int], int] = field(default_factory=dict)
    ends: set[int] = field(default_factory=set)  # the lengths at which an answer ended

    def rank(self, tokens: list[int]) -> int:
        return bisect_left(self.children, tokens, key=lambda child: child.tokens)

    def nearest(self, tokens: list[int]) -> list["_Node"]:
        """One of these children has the most in common with the tokens."""
        at = self.rank(tokens)
        return self.children[max(at - 1, 0) : at + 1]


class Prefix(NamedTuple):
    length: int
    lines: Lines
    common: int  # tokens that some text shares; a window or a recurrent state may reach only `length` of them


class PrefixCache:
    """Each scope has a tree of its own. What was used the longest ago goes first."""

    def __init__(self, pool: Pool, layout: SequenceState) -> None:
        self._pool, self._layout, self._size = pool, layout, layout.page_positions
        self._roots: dict[Hashable, _Node] = {}
        self._scopes: dict[_Node, Hashable] = {}
        self._by_age: OrderedDict[tuple[_Node, int, int], None] = OrderedDict()

    def store(self, scope: Hashable, tokens: list[int], lines: Lines, ended: bool = False) -> None:
        """`lines` are those of a slot that holds just these tokens."""
        if not tokens:
            return
        if scope not in self._roots:
            self._scopes[self._roots.setdefault(scope, _Node([]))] = scope
        path = [self._roots[scope]]
        for start in range(0, len(tokens), self._size):
            path.append(_child(path[-1], tokens[start : start + self._size]))
        path[-1].ends |= {len(tokens)} if ended else set()
        # A page is of no use without those before it, so the last are the oldest.
        for page, node in reversed(list(enumerate(path[1:]))):
            length = min(len(tokens), (page + 1) * self._size)
            for index, (cache, line) in enumerate(zip(self._layout.caches, lines, strict=True)):
                if cache.recurrent and node is path[-1]:
                    self._add(node, index, length, line[0])
                elif not cache.recurrent and page in line:
                    self._add(node, index, length, line[page])

    def find(self, scope: Hashable, tokens: list[int], cuts: Sequence[int]) -> Prefix:
        """The longest prefix whose length is one of `cuts`, which are in order, or that ends an answer."""
        best = Prefix(0, [{} for _ in self._layout.caches], 0)
        if scope not in self._roots:
            return best
        path, start = [self._roots[scope]], 0
        while len(rest := tokens[start : start + self._size]) == self._size:
            if not (whole := [child for child in path[-1].nearest(rest) if child.tokens == rest]):
                break
            path, start = path + whole, start + self._size
        common, at = start, path[-1].rank(rest)
        best = self._longest(path[1:], start, cuts) or best
        for side in (reversed(path[-1].children[:at]), path[-1].children[at:]):
            for child in side:  # each has less in common than the last
                shared = start + common_length(child.tokens, rest)
                common, past = max(common, shared), max(best.length, start)
                if shared <= past:  # no sooner, or finding an end would tell which child is the nearest
                    break
                if max([cut_to(cuts, shared), *(end for end in child.ends if end <= shared)]) > past:
                    best = self._longest([*path[1:], child], shared, cuts, past) or best
        return best._replace(common=common)

    def evict(self) -> bool:
        """Give up the page that was used the longest ago, if there is one."""
        if not self._by_age:
            return False
        node, index, length = next(iter(self._by_age))
        self._remove(node, index, length)
        while not node.places and not node.children:
            if not node.parent:
                del self._roots[self._scopes.pop(node)]
                break
            del node.parent.children[node.parent.rank(node.tokens)]
            node = node.parent
        return True

    def _longest(self, path: list[_Node], most: int, cuts: Sequence[int], past: int = 0) -> Prefix | None:
        def lengths(page: int) -> Iterator[int]:
            """That the page's node might serve."""
            for _, length in path[page].places:
                length = min(length, most)
                yield length if length in path[page].ends else cut_to(cuts, length)

        candidates = {length for page in range(past // self._size, len(path)) for length in lengths(page)}
        candidates |= {end for node in path[-1:] for end in node.ends if end <= most}
        for length in takewhile(lambda length: length > past, sorted(candidates, reverse=True)):
            if lines := self._lines(path, length):
                return Prefix(length, lines, most)
        return None

    def _lines(self, path: list[_Node], length: int) -> Lines | None:
        """If every page that the next position sees is there."""
        lines: Lines = [{} for _ in self._layout.caches]
        for index, cache in reversed(list(enumerate(self._layout.caches))):  # the likeliest to lack one first
            last = self._layout.pages(length) - 1
            for page in [last] if cache.recurrent else reversed(self._layout.seen(cache, length)):
                if not (key := self._serving(path[page], index, min(length, (page + 1) * self._size))):
                    return None
                lines[index][0 if cache.recurrent else page] = path[page].places[key]
        return lines

    def _serving(self, node: _Node, index: int, length: int) -> tuple[int, int] | None:
        most = length if self._layout.caches[index].recurrent else ALL
        return next((key for key in node.places if key[0] == index and length <= key[1] <= most), None)

    def _add(self, node: _Node, index: int, length: int, place: int) -> None:
        if key := self._serving(node, index, length):
            return self._by_age.move_to_end((node, *key))
        self._pool.hold(place, self._claim(index, length))
        if not self._layout.caches[index].recurrent:
            for shorter in [key for key in node.places if key[0] == index]:
                self._remove(node, *shorter)
        node.places[index, length], self._by_age[node, index, length] = place, None

    def _remove(self, node: _Node, index: int, length: int) -> None:
        del self._by_age[node, index, length]
        self._pool.release(node.places.pop((index, length)), self._claim(index, length))

    def _claim(self, index: int, length: int) -> float:
        """A sequence that goes on from the end of a cached text writes into its page, with no copy."""
        return ALL if self._layout.caches[index].recurrent else length


def _child(parent: _Node, tokens: list[int]) -> _Node:
    for child in parent.nearest(tokens):
        if child.tokens[: len(tokens)] == tokens[: len(child.tokens)]:
            child.tokens = max(child.tokens, tokens, key=len)
            return child
    parent.children.insert(parent.rank(tokens), child := _Node(tokens, parent))
    return child


def cut_to(cuts: Sequence[int], length: int) -> int:
    """The last of them up to `length`. The first is 0."""
    return cuts[bisect_right(cuts, length) - 1]


def common_length(first: list[int], second: list[int]) -> int:
    # Slices compare far faster than a loop over tokens runs.
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
