"""Putting a function of our own around one of onnxruntime's methods."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: type, name: str, patch: Callable[[Any, list[Any]], Any]) -> None:
    """`patch` gets the method and its arguments, also those that the program has given by name."""
    method = getattr(owner, name)
    code = inspect.unwrap(method).__code__
    names = code.co_varnames[: code.co_argcount]

    @functools.wraps(method)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        given = list(arguments)
        while keywords and len(given) < len(names) and names[len(given)] in keywords:
            given.append(keywords.pop(names[len(given)]))
        return patch(functools.partial(method, **keywords) if keywords else method, given)

    setattr(owner, name, patched)
