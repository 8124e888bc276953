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
    # What sets it apart, as a value for each of several features.
    traits: list[tuple[str, int]]
    # The name, numpy type and shape of each input, and the bytes that they take together.
    inputs: list[tuple[str, str, Sequence[int]]]
    size: int


class Stored(NamedTuple):
    call: Call
    path: str
    # Where its inputs start.
    offset: int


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
            found.append(Stored(call, path, start))
            offset = file.seek(start + call.size)
    return made, found


def write_calls(path: str, made: int, calls: Iterable[Stored]) -> None:
    with open(path, "wb", BUFFER_BYTES) as file:
        file.write(as_number(made))
        for source, own in groupby(calls, lambda stored: stored.path):
            with open(source, "rb") as content:
                for call, _, offset in own:
                    content.seek(offset)
                    file.write(header_of(call))
                    file.write(content.read(call.size))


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
        for feature, value in calls[index].traits:
            having[feature, value].append(index)
    values = Counter(feature for feature, _ in having)
    turn = [math.inf] * len(calls)
    for (feature, _), indices in having.items():
        for rank, index in enumerate(indices[: limits.calls], start=1):
            if rank * values[feature] < turn[index]:
                turn[index] = rank * values[feature]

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
