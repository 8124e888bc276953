"""Whether a rewritten model still computes what the original does, and if not, who is at fault."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from quantcli.config.fusion import Fusion
from quantcli.evaluate.error import Error
from quantcli.fusion.driver import fuse
from quantcli.fusion.matching import made_by
from quantcli.fusion.record import Check, FusionRecord
from quantcli.graph.edit import is_constant, values
from quantcli.model.outputs import record_outputs, run_outputs
from quantcli.numerics.arithmetic import MAX_SQNR_DB
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import seeded, seeds
from quantcli.runtime.session import Runtime, Session
from quantcli.system.errors import ModelError
from quantcli.system.progress import step, track

# Regrouping sums moves a float32 result by 100 dB or so, and a wrong rule by far more. Rounding
# to float16 or to integers inside a model magnifies the same small differences.
_FLOAT32_DB, _FLOAT16_DB, _ROUNDING_DB = 80.0, 40.0, 30.0
_ROUNDING_OPS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})
_SATURATING_OPS = ("Sigmoid", "Softmax", "Tanh", "ArgMax")
_RUNTIME_MARGIN_DB = 12.0
_NEGLIGIBLE = 2e-6  # the runtime's own Sigmoid and Tanh are no closer than this near zero
_TIED_SHARE = 1e-3  # of integer outputs, which a near tie may flip
_OPTIMIZED_BATCHES, _STEPWISE_BATCHES = 2, 3


def verified(
    reference: "Reference | None",
    prepared: ir.Model,
    settings: Fusion,
    finish: Callable[[ir.Model], ir.Model] = lambda model: model,
) -> tuple[ir.Model, FusionRecord]:
    """Fuse `prepared`, `finish` it, and record how the result compares with the original."""
    with step("Fusing"):
        fused, record = fuse(prepared, settings)
        fused = finish(fused)
    if reference is None:
        return fused, record
    check = reference.check(fused)
    if check.status == "different":
        applied = [entry.rule for entry in record.rules if entry.count]

        def differs(count: int) -> bool:
            only = {"rules": tuple(applied[:count]), "runtime_operators": False}
            trial, _ = fuse(prepared, settings.model_copy(update=only))
            return reference.check(finish(trial)).status == "different"

        with step("Looking for the rule at fault"):
            fewest = bisect_left(range(len(applied)), True, key=differs)
        check = check.model_copy(update={"rule_at_fault": applied[fewest - 1] if fewest else None})
    return fused, record.model_copy(update={"check": check})


def _beyond_rounding(gap: Error, least_db: float) -> str | None:
    """What is wrong with a value, if it differs by more than rounding."""
    if gap.mismatch:
        return f"differs: {gap.mismatch}"
    if gap.changed:
        many = gap.changed > _TIED_SHARE * gap.size
        return f"differs in {gap.changed} of {gap.size} elements" if many else None
    if gap.sqnr_db < least_db and gap.largest > _NEGLIGIBLE:
        return f"differs by up to {gap.largest:.3g} ({gap.sqnr_db:.1f} dB)"
    return None


class Reference:
    """The original's outputs, with the runtime's own rewrites switched off."""

    def __init__(self, model: ir.Model, batches: Sequence[Batch], runtime: Runtime) -> None:
        self.model, self.batches, self.runtime = seeded(model), batches, runtime
        self.logits, self.least_db = _logits(model), _least_db(model)
        session = Session(_exposing(self.model, self.logits), runtime, optimize=False, packed=False)
        self.outputs = record_outputs(session, batches)

    def check(self, candidate: ir.Model) -> Check:
        count, candidate = len(self.batches), seeded(candidate)
        try:
            gaps = self._gaps(_exposing(candidate, self.logits), optimize=False)
            objection = self._objection(gaps) or self._objection_when_optimized(candidate)
            unstable = self._instability() if objection else None
            if unstable:
                objection = self._objection_step_by_step(candidate)
        except ModelError as error:
            return Check(status="different", batches=count, detail=f"the result fails ({error})")
        if objection and self._draws_differ(candidate):
            return Check(status="not_run", detail="its random numbers could not be repeated")
        if not objection and not any(gap.size for gap in gaps.values()):
            return Check(status="not_run", detail="the original gives no finite output")
        gaps = {name: gap for name, gap in gaps.items() if name not in self.logits}
        floats = [gap for gap in gaps.values() if not gap.changed] or [Error()]
        worst = min(gap.sqnr_db for gap in floats)
        return Check(
            status="different" if objection else "equal",
            batches=count,
            largest_difference=max(gap.largest for gap in floats),
            sqnr_db=worst if worst < MAX_SQNR_DB else None,
            detail=objection or unstable,
            stepwise=bool(unstable),
        )

    def _gaps(self, model: ir.Model, optimize: bool, limit: int | None = None) -> dict[str, Error]:
        session = Session(model, self.runtime, optimize, packed=False)
        batches = track(self.batches, "Checking the result") if limit is None else self._few(limit)
        gaps = {name: Error() for name in session.output_names}
        for got, want in zip(run_outputs(session, batches), self.outputs, strict=False):
            for name, gap in gaps.items():
                gap.add(want[name], got[name])
        return gaps

    def _few(self, limit: int) -> Iterator[Batch]:
        return (self.batches[index] for index in range(min(limit, len(self.batches))))

    @cached_property
    def _own_gaps(self) -> dict[str, Error]:
        """How far the runtime's own optimizer moves the original."""
        return self._gaps(_exposing(self.model, self.logits), optimize=True)

    def _objection(self, gaps: dict[str, Error]) -> str | None:
        """A sensitive model may move about as far as the runtime's own optimizer moves it."""
        for name, gap in gaps.items():
            if _beyond_rounding(gap, self.least_db) is None:
                continue
            own_db = max(self._own_gaps[name].sqnr_db, _ROUNDING_DB)
            if objection := _beyond_rounding(gap, min(self.least_db, own_db - _RUNTIME_MARGIN_DB)):
                return f"{'value' if name in self.logits else 'output'} {name!r} {objection}"
        return None

    def _objection_when_optimized(self, candidate: ir.Model) -> str | None:
        objection = self._objection(self._gaps(candidate, True, _OPTIMIZED_BATCHES))
        return objection and f"{objection} with the runtime's optimizations on"

    def _instability(self) -> str | None:
        """The evidence that the outputs amplify rounding too much to tell right from wrong."""
        for name, gap in self._own_gaps.items():
            if (
                not gap.changed
                and gap.sqnr_db < _ROUNDING_DB
                and (moved := _beyond_rounding(gap, _ROUNDING_DB))
            ):
                return f"under onnxruntime's own optimizer, the original's {name!r} {moved}"
        return None

    def _objection_step_by_step(self, candidate: ir.Model) -> str | None:
        """Give each rewritten part the original's own values, and compare what comes out."""
        names = _rewritten_values(self.model, candidate)
        inputs = {name: f"{name}/as in the original" for name in names}
        original = Session(_exposing(self.model, names), self.runtime, optimize=False, packed=False)
        parts = Session(_cut_open(candidate, inputs), self.runtime, optimize=False, packed=False)
        gaps = {name: Error() for name in parts.output_names}
        for batch in self._few(_STEPWISE_BATCHES):
            (want,) = run_outputs(original, [batch])
            feeds = {**batch.feeds, **{inputs[name]: want[name] for name in names}}
            (got,) = run_outputs(parts, [replace(batch, feeds=feeds)])
            for name, gap in gaps.items():
                gap.add(want[name], got[name])
        objections = ((name, _beyond_rounding(gap, self.least_db)) for name, gap in gaps.items())
        return next((f"value {name!r} {why}" for name, why in objections if why), None)

    def _draws_differ(self, candidate: ir.Model) -> bool:
        """Inlining and renaming can give a random node another seed than its original's."""
        return not seeds(candidate) <= seeds(self.model)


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


def _rewritten_values(original: ir.Model, candidate: ir.Model) -> set[str]:
    """The inner floats of the main graph that both models have, and compute in different ways."""
    before = {value.name: _recipe(node) for node in original.graph for value in node.outputs}
    return {
        value.name
        for node in candidate.graph
        for value in node.outputs
        if value.name
        and value.name in before
        and before[value.name] != _recipe(node)
        and isinstance(value.type, ir.TensorType)
        and value.type.dtype.is_floating_point()
        and not value.is_graph_output()
    }


def _cut_open(model: ir.Model, inputs: Mapping[str, str]) -> ir.Model:
    """A copy in which each of these values is an output, and its readers take a new input."""
    model = model.clone()
    for value in [v for node in model.graph for v in node.outputs if v.name in inputs]:
        fed = ir.Value(name=inputs[value.name or ""], type=value.type)
        value.replace_all_uses_with(fed)
        model.graph.inputs.append(fed)
        model.graph.outputs.append(value)
    return model


def _recipe(node: ir.Node) -> tuple[str | None, ...]:
    return node.op_type, *(v.name for v in node.inputs if v is not None and not is_constant(v))
