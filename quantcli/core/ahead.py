"""Overlapping the making of an item with the use of the one before."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def ahead(items: Iterator[T]) -> Iterator[T]:
    """`items`, each made in another thread while the caller works on the last."""
    context = copy_context()

    def advance() -> list[T]:
        return list(islice(items, 1))

    with ThreadPoolExecutor(1) as worker:
        pending = worker.submit(context.run, advance)
        while made := pending.result():
            pending = worker.submit(context.run, advance)
            yield made.pop()
