"""Disjoint sets."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def connected(items: Iterable[T], links: Iterable[Iterable[T]]) -> list[tuple[T, ...]]:
    """Split `items` into the sets that `links` join, keeping their order."""
    parent = {item: item for item in items}

    def root(item: T) -> T:
        while parent[item] != item:
            parent[item] = item = parent[parent[item]]
        return item

    for first, *others in map(list, links):
        for other in others:
            parent[root(other)] = root(first)
    sets = defaultdict(list)
    for item in parent:
        sets[root(item)].append(item)
    return [tuple(members) for members in sets.values()]
