"""What a rule is: a function from a node to no match, a refusal or an edit."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from quantcli.fusion.rewriter import Rewriter


class Stage(IntEnum):
    """Rules run stage by stage, so that none takes apart what an earlier one looks for."""

    TIDY = 0
    RECOGNISE = 1
    MERGE = 2
    FINISH = 3
    RUNTIME = 4
    """onnxruntime's own operators, which the user has to ask for."""


class Declined(Exception):
    """Raised by a rule that recognises its pattern and must leave it; holds the reason."""


@dataclass(frozen=True)
class Edit:
    """A change that has not been made yet, and the opset that it needs."""

    apply: Callable[[Rewriter], object]
    opset: int = 0


@dataclass(frozen=True)
class Rule:
    """`match` is tried on each node whose type is among `anchors`, and changes nothing.

    A rule that needs the whole model at once has a `sweep` instead, which counts its own edits.
    """

    name: str
    summary: str
    stage: Stage
    anchors: tuple[str, ...] = ()
    match: Callable[[ir.Node], Edit | None] = lambda _: None
    sweep: Callable[[Rewriter], int] = lambda _: 0
