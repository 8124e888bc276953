"""Fuse a model under construction, and hold the result to the original."""

from typing import Any

import onnx_ir as ir

from quantcli.config.fusion import Fusion
from quantcli.fusion.driver import fuse
from quantcli.fusion.prepare import prepare
from quantcli.fusion.record import FusionRecord
from tests.nets import Net, assert_same


def fused(net: Net, tolerance: float = 1e-4, **settings: Any) -> tuple[ir.Model, FusionRecord]:
    """The fused model, which has been run with the runtime's optimizations off and on."""
    model, record = fuse(prepare(net.ir(), fold=False), Fusion(**settings))
    assert_same(net.proto(), model, net.batches(), tolerance)
    return model, record


def applied(record: FusionRecord) -> dict[str, int]:
    return {entry.rule: entry.count for entry in record.rules if entry.count}


def reasons(record: FusionRecord, rule: str) -> str:
    return " | ".join(match.reason for match in record.declined if match.rule == rule)
