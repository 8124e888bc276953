"""Whether a rewritten model still computes what the original does, and if not, who is at fault."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.config.fusion import Fusion
from quantcli.core.errors import ModelError
from quantcli.core.progress import step, track
from quantcli.core.samples import Array, Batch
from quantcli.drift.outputs import Outputs, record_outputs, run_outputs
from quantcli.fusion.driver import fuse
from quantcli.fusion.matching import made_by
from quantcli.fusion.record import Check, FusionRecord
from quantcli.graph.edit import operand, values
from quantcli.graph.fold import RANDOM_OPS
from quantcli.graph.session import Runtime, Session, session_options

# Regrouping sums moves a float32 result by 100 dB or so, and a wrong rule by far more. Rounding
# to float16 or to integers inside a model magnifies the same small differences.
_FLOAT32_DB, _FLOAT16_DB, _ROUNDING_DB = 80.0, 40.0, 30.0
_ROUNDING_OPS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})
_SATURATING_OPS = ("Sigmoid", "Softmax", "Tanh", "ArgMax")
_NEGLIGIBLE = 2e-6  # the runtime's own Sigmoid and Tanh are no closer than this near zero
_RUNTIME_MARGIN_DB = 12.0
_TIED_SHARE = 1e-3  # of integer outputs, which a near tie may flip
_OPTIMIZED_BATCHES = 2


def lean_session(model: ir.Model, runtime: Runtime, optimize: bool = False) -> Session:
    """A session that makes no private copy of the weights."""
    options = session_options(runtime, optimize)
    options.add_session_config_entry("session.disable_prepacking", "1")
    return Session(model, runtime, options=options)


def check_equal(
    original: ir.Model, candidate: ir.Model, batches: Sequence[Batch], runtime: Runtime
) -> Check:
    """Compare outputs on `batches`. Raises ModelError only if it is the original that fails."""
    return _Reference(original, batches, runtime).check(candidate)


def verified(
    original: ir.Model,
    prepared: ir.Model,
    settings: Fusion,
    batches: Sequence[Batch],
    runtime: Runtime,
) -> tuple[ir.Model, FusionRecord]:
    """Fuse `prepared`, and record how the result compares with `original`."""
    reference = _Reference(original, batches, runtime)
    with step("Fusing"):
        fused, record = fuse(prepared, settings)
    check = reference.check(fused)
    if check.status == "different":
        applied = [entry.rule for entry in record.rules if entry.count]

        def differs(count: int) -> bool:
            only = {"rules": tuple(applied[:count]), "runtime_operators": False}
            trial, _ = fuse(prepared, settings.model_copy(update=only))
            return reference.check(trial).status == "different"

        with step("Looking for the rule at fault"):
            fewest = bisect_left(range(len(applied)), True, key=differs)
        check = check.model_copy(update={"rule_at_fault": applied[fewest - 1] if fewest else None})
    return fused, record.model_copy(update={"check": check})


@dataclass
class _Gap:
    """How far one output is from the original's, over all batches."""

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0
    compared: int = 0
    flipped: int = 0
    fault: str | None = None

    def add(self, want: Array, got: Array) -> None:
        if (want.shape, want.dtype.kind) != (got.shape, got.dtype.kind):
            self.fault = f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        elif want.dtype.kind != "f":
            self.compared += want.size
            self.flipped += int(np.count_nonzero(want != got))
        else:
            # Mask values such as -3.4e38 would drown any error, so they only have to stay put.
            usual = np.abs(want) < min(1e30, float(np.finfo(want.dtype).max))
            kept = np.allclose(got[~usual], want[~usual], rtol=1e-3, equal_nan=True)
            if not kept or not np.isfinite(got[usual]).all():
                self.fault = "has NaN or infinity in other places"
                return
            wanted = want[usual].astype(np.float64)
            error = got[usual] - wanted
            self.compared += wanted.size
            self.signal += float(wanted @ wanted)
            self.noise += float(error @ error)
            self.largest = max(self.largest, float(np.abs(error).max(initial=0)))

    @property
    def sqnr_db(self) -> float:
        return 10 * math.log10(max(self.signal, 1e-30) / self.noise) if self.noise else math.inf

    def objection(self, least_db: float) -> str | None:
        if self.flipped > _TIED_SHARE * self.compared:
            return self.fault or f"differs in {self.flipped} of {self.compared} elements"
        if self.sqnr_db < least_db and self.largest > _NEGLIGIBLE:
            return self.fault or f"differs by up to {self.largest:.3g} ({self.sqnr_db:.1f} dB)"
        return self.fault


class _Reference:
    """The original's outputs, with the runtime's own rewrites switched off."""

    def __init__(self, model: ir.Model, batches: Sequence[Batch], runtime: Runtime) -> None:
        self.model, self.batches, self.runtime = model, batches, runtime
        self.logits = _logits(model)
        session = lean_session(_exposing(model, self.logits), runtime)
        self.outputs = record_outputs(session, batches)
        self._own_gaps: dict[str, _Gap] | None = None

    def check(self, candidate: ir.Model) -> Check:
        count = len(self.batches)
        try:
            gaps = self._gaps(_exposing(candidate, self.logits), optimize=False)
            objection = self._objection(gaps) or self._objection_when_optimized(candidate)
        except ModelError as error:
            return Check(status="different", batches=count, detail=f"the result fails ({error})")
        if objection and _is_random(self.model):
            return Check(status="not_run", detail="the model draws random numbers")
        if not objection and not any(gap.compared for gap in gaps.values()):
            return Check(status="not_run", detail="the original gives no finite output")
        gaps = {name: gap for name, gap in gaps.items() if name not in self.logits}
        worst = min(gap.sqnr_db for gap in gaps.values())
        return Check(
            status="different" if objection else "equal",
            batches=count,
            largest_difference=max(gap.largest for gap in gaps.values()),
            sqnr_db=worst if math.isfinite(worst) else None,
            detail=objection,
        )

    def _gaps(self, model: ir.Model, optimize: bool, limit: int | None = None) -> dict[str, _Gap]:
        session = lean_session(model, self.runtime, optimize)
        batches: Iterable[Batch] = track(self.batches, "Checking the result")
        if limit is not None:
            batches = (self.batches[index] for index in range(min(limit, len(self.batches))))
        gaps = {name: _Gap() for name in session.output_names}
        pairs: Iterable[tuple[Outputs, Outputs]]
        pairs = zip(run_outputs(session, batches), self.outputs, strict=False)
        for got, want in pairs:
            for name, gap in gaps.items():
                gap.add(want[name], got[name])
        return gaps

    def _objection_when_optimized(self, candidate: ir.Model) -> str | None:
        objection = self._objection(self._gaps(candidate, True, _OPTIMIZED_BATCHES))
        return objection and f"{objection} with the runtime's optimizations on"

    def _objection(self, gaps: dict[str, _Gap]) -> str | None:
        """A sensitive model may move about as far as the runtime's own optimizer moves it."""
        least_db = _least_db(self.model)
        for name, gap in gaps.items():
            if gap.objection(least_db) is None:
                continue
            self._own_gaps = self._own_gaps or self._gaps(_exposing(self.model, self.logits), True)
            allowed = min(least_db, self._own_gaps[name].sqnr_db - _RUNTIME_MARGIN_DB)
            if objection := gap.objection(max(allowed, _ROUNDING_DB - _RUNTIME_MARGIN_DB)):
                return f"{'value' if name in self.logits else 'output'} {name!r} {objection}"
        return None


def _logits(model: ir.Model) -> set[str]:
    """What the final Sigmoids and the like read: once saturated, those would hide any error."""
    last = (made_by(output, *_SATURATING_OPS) for output in model.graph.outputs)
    inputs = (node.inputs[0] for node in last if node is not None)
    return {v.name for v in inputs if v is not None and v.name and not v.is_graph_output()}


def _exposing(model: ir.Model, names: set[str]) -> ir.Model:
    """`model` with those of these inner values that it still has as further outputs."""
    if not names:
        return model
    model = model.clone()
    model.graph.outputs.extend(v for node in model.graph for v in node.outputs if v.name in names)
    return model


def _least_db(model: ir.Model) -> float:
    nodes = list(model.graph.all_nodes())
    if any(node.op_type in _ROUNDING_OPS for node in nodes):
        return _ROUNDING_DB
    types: set[int | None] = {value.dtype for value in values(model)}
    types |= {node.attributes.get_int("to") for node in nodes if node.op_type == "Cast"}
    return _FLOAT16_DB if ir.DataType.FLOAT16 in types else _FLOAT32_DB


def _is_random(model: ir.Model) -> bool:
    return any(
        node.op_type in RANDOM_OPS and (node.op_type != "Dropout" or operand(node, 2) is not None)
        for node in model.graph.all_nodes()
    )
