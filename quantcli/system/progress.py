"""Progress events. The engine reports them; whoever wants to draw them installs a display."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[int], None]
Display = Callable[[str, int | None], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def displayed_by(display: Display) -> Iterator[None]:
    """Send the progress of everything inside the block to `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def step(description: str, total: int | None = None) -> Iterator[Advance]:
    """Mark a piece of work; call the result with the number of units just finished."""
    display = _display.get()
    if display is None:
        yield lambda _: None
    else:
        with display(description, total) as advance:
            yield advance


def track(items: Collection[T], description: str) -> Iterator[T]:
    with step(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
