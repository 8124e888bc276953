"""A file of a model's calls, and which calls to keep when there are too many.

The file starts with the number of calls that were made, kept or not. Each kept call follows as the
length of its JSON header, that header, and the bytes of its inputs. Numbers have 8 bytes, the
lowest first. A call that a kill has cut short is no part of the file.
"""

from __future__ import annotations

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

FEATURES = 16
BUFFER_BYTES = 1 << 18
_WIDTH = 8
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_DECODER = json.JSONDecoder()


class Limits(NamedTuple):
    """For one model."""

    calls: int
    size: int


class Call(NamedTuple):
    # Which process made it, and how many calls that had made before.
    process: int
    number: int
    # A random number. Of calls that are alike, those with the lowest are kept.
    lot: int
    # What sets it apart. A trait is a value times `FEATURES`, plus the number of its feature.
    traits: list[int]
    # The bytes that its inputs take together, and the name, numpy type and shape of each.
    size: int
    inputs: Sequence[tuple[str, str, Sequence[int]]]


class Stored(NamedTuple):
    call: Call
    path: str
    # Where its inputs start, and where all of it starts if the file has this very `call`.
    offset: int
    start: int | None


def as_number(count: int) -> bytes:
    return count.to_bytes(_WIDTH, "little")


def header_of(call: Call) -> bytes:
    header = _ENCODER.encode(call).encode()
    return as_number(len(header)) + header


def read_calls(path: str) -> tuple[int, list[Stored]]:
    """How many calls were made, and those that the file holds."""
    found, end, offset = [], os.path.getsize(path), _WIDTH
    with open(path, "rb", buffering=0) as file:
        made = int.from_bytes(file.read(_WIDTH), "little")
        while 0 < (length := int.from_bytes(file.read(_WIDTH), "little")) <= end - offset - _WIDTH:
            call = Call(*_DECODER.raw_decode(file.read(length).decode())[0])
            start = offset + _WIDTH + length
            if not 0 <= call.size <= end - start:
                break
            found.append(Stored(call, path, start, offset))
            offset = file.seek(start + call.size)
    return made, found


def write_calls(path: str, made: int, calls: Iterable[Stored]) -> None:
    with open(path, "wb", BUFFER_BYTES) as file:
        file.write(as_number(made))
        for source, own in groupby(calls, lambda stored: stored.path):
            with open(source, "rb", buffering=0) as content:
                for call, _, offset, start in own:
                    if start is None:
                        file.write(header_of(call))
                        start = offset
                    content.seek(start)
                    file.write(content.read(offset + call.size - start))


def choose(stored: Sequence[Stored], limits: Limits) -> list[Stored]:
    """A sample within the limits, in the order given.

    Half of it is drawn evenly from all calls. The other half is shared out equally among the
    features, and among the values of each, so a value that is rare has as many calls as a common
    one. Both go by the calls' lots, so a sample of samples is a sample of all that they came from.
    """
    calls = [each.call for each in stored]
    if len(calls) <= limits.calls and sum(call.size for call in calls) <= limits.size:
        return list(stored)
    by_lot = sorted(range(len(calls)), key=lambda index: calls[index].lot)
    having = defaultdict(list)
    for index in by_lot:
        for trait in calls[index].traits:
            having[trait].append(index)
    values = Counter(trait % FEATURES for trait in having)
    # A call's turn is its best rank among the calls with one of its traits, times the number of
    # values that the trait's feature has.
    turn = [math.inf] * len(calls)
    for trait, indices in having.items():
        step = place = values[trait % FEATURES]
        for index in indices:
            if place < turn[index]:
                turn[index] = place
            place += step

    taken: set[int] = set()
    size = 0
    for share, order in ((0.5, by_lot), (1, sorted(by_lot, key=turn.__getitem__))):
        for index in order:
            if len(taken) + 1 > share * limits.calls:
                break
            if index not in taken and size + calls[index].size <= share * limits.size:
                taken.add(index)
                size += calls[index].size
    return [stored[index] for index in sorted(taken)]
