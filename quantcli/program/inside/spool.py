"""A file of a model's calls, and which calls to keep when there are too many.

The file starts with the number of calls that were made, kept or not. Each kept call follows as the
length of its JSON header, that header, and the bytes of its inputs. Numbers have 8 bytes, the
lowest first. A call that a kill has cut short is no part of the file.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_WIDTH = 8


class Limits(NamedTuple):
    """For one model."""

    calls: int
    size: int


class Call(NamedTuple):
    # Which process made it, and how many calls that had made before.
    process: int
    number: int
    # A random number. Of calls that are alike, those with the lowest are kept.
    lot: float
    # What sets it apart, as a value for each of several features.
    traits: list[tuple[str, int]]
    # The name, numpy type and shape of each input, and the bytes that they take together.
    inputs: list[tuple[str, str, list[int]]]
    size: int


class Stored(NamedTuple):
    call: Call
    path: str
    # Where its inputs start.
    offset: int


def as_number(count: int) -> bytes:
    return count.to_bytes(_WIDTH, "little")


def header_of(call: Call) -> bytes:
    header = json.dumps(call, separators=(",", ":")).encode()
    return as_number(len(header)) + header


def read_calls(path: str) -> tuple[int, list[Stored]]:
    """How many calls were made, and those that the file holds."""
    found, end = [], os.path.getsize(path)
    with open(path, "rb") as file:
        made = int.from_bytes(file.read(_WIDTH), "little")
        while 0 < (length := int.from_bytes(file.read(_WIDTH), "little")) <= end - file.tell():
            call = Call(*json.loads(file.read(length)))
            if not 0 <= call.size <= end - file.tell():
                break
            found.append(Stored(call, path, file.tell()))
            file.seek(call.size, os.SEEK_CUR)
    return made, found


def write_calls(path: str, made: int, calls: Iterable[Stored]) -> None:
    with open(path, "wb") as file:
        file.write(as_number(made))
        for call, source, offset in calls:
            with open(source, "rb", buffering=0) as content:
                content.seek(offset)
                file.write(header_of(call))
                file.write(content.read(call.size))


def choose(stored: Sequence[Stored], limits: Limits) -> list[Stored]:
    """A sample within the limits, in the order given.

    Half of it is drawn evenly from all calls. The other half is shared out equally among the
    features, and among the values of each, so a value that is rare has as many calls as a common
    one. Both go by the calls' lots, so a sample of samples is a sample of all that they came from.
    """
    by_lot = sorted(range(len(stored)), key=lambda index: stored[index].call.lot)
    traits = {(feature, value) for each in stored for feature, value in each.call.traits}
    values = Counter(feature for feature, _ in traits)
    seen: Counter[tuple[str, int]] = Counter()
    turn = {}
    for index in by_lot:
        own = [(feature, value) for feature, value in stored[index].call.traits]
        seen.update(own)
        turn[index] = min((seen[trait] * values[trait[0]] for trait in own), default=len(stored))

    taken: set[int] = set()
    size = 0
    for share, order in ((0.5, by_lot), (1, sorted(by_lot, key=turn.__getitem__))):
        for index in order:
            more = stored[index].call.size
            fits = len(taken) + 1 <= share * limits.calls and size + more <= share * limits.size
            if fits and index not in taken:
                taken.add(index)
                size += more
    return [stored[index] for index in sorted(taken)]
