"""The folder through which the program's processes report to quantcli."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import FAULT, NO_FAULT


class SharedFolder:
    def __init__(self, path: str) -> None:
        self.path, self.has_fault = path, False

    def place(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def mark(self, *names: str) -> None:
        with open(self.place(*names), "a"):
            pass

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A fault in the block is for quantcli to tell. The program goes on."""
        try:
            yield
        except Exception as error:
            self.has_fault = True
            cause = getattr(error, "strerror", None) or f"{type(error).__name__} {error}"
            name = FAULT + re.sub(r"[^A-Za-z0-9_ ']", " ", cause)[:150].strip()
            with suppress(OSError):  # another process was first
                os.rename(self.place(NO_FAULT), self.place(name))
