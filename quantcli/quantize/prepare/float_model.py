"""The float model that `calibrate` works on: every rewrite, and then the check."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from quantcli.config.fusion import Fusion
from quantcli.config.matching import exact, sections_for
from quantcli.config.target import target_of
from quantcli.evaluate.job import Job
from quantcli.evaluate.measure import task_of
from quantcli.evaluate.record import Verdict
from quantcli.evaluate.tasks.task import Task
from quantcli.fusion.check import Reference, verified
from quantcli.fusion.driver import fuse, heirs_in
from quantcli.fusion.prepare import prepare
from quantcli.fusion.record import Check, FusionRecord
from quantcli.fusion.rules import selected
from quantcli.graph.edit import is_op, opset
from quantcli.graph.opset import OLD_OPSET, raise_opset, without_gelu
from quantcli.quantize.embedding.finder import find_tables
from quantcli.quantize.plan.plan import PER_CHANNEL_OPSET
from quantcli.quantize.prepare import float16
from quantcli.quantize.prepare.attention import unpack_attention
from quantcli.quantize.prepare.batch_norm import lower_batch_norms
from quantcli.quantize.prepare.folded import input_folds, keep_out_of_fusion, layer_names
from quantcli.quantize.prepare.standard import to_standard
from quantcli.quantize.prepare.weights import uncover
from quantcli.quantize.settings import Edits, NodeSettings, exclusion
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import is_random
from quantcli.system.errors import ModelError
from quantcli.system.progress import step
from quantcli.targets.scheme import W8_AT_LOAD

# These take a node apart for speed, which would hide it from the methods and from a target's own
# kernel. So they wait for the quantized graph, and for a target that asks for them.
_LATE_RULES = ("prelu",)


class FloatModel:
    """The job's model, prepared, fused and lowered, and checked on the first of `batches`.

    It `is_fitted` if there is data to calibrate it on.
    """

    def __init__(self, job: Job, batches: Sequence[Batch], is_fitted: bool) -> None:
        self._is_fitted = is_fitted
        self._config, self.halves = job.config, float16.Originals()
        self.target = target_of(job.config)
        self._first_opset = opset(job.source.model)
        with step("Preparing the model"):
            prepared = prepare(job.source.model, fold=False)
            prepared, too_old = to_standard(prepared), None
            self._uncovered = uncover(prepared)
            try:
                prepared = raise_opset(prepared, self.target.opset)
            except ModelError as error:
                if W8_AT_LOAD not in self.target.schemes:  # which alone needs no newer opset
                    raise
                too_old = str(error)
        self._reference = Reference(job.source.model, batches[:1], job.runtime) if batches else None
        # `exclude` may name these, even if they do not outlast fusion.
        self.original_names = {
            x.name or "" for y in (job.source.model, prepared) for x in y.graph.all_nodes()
        }
        self.model, self.fusion = self._fuse(prepared)
        self.input_folds = [
            x for x in input_folds(prepared, self._heirs) if x.layer in self._layers
        ]
        if objection := self.target.objection(self.model):
            raise ModelError(f"{job.source.path} does not suit {job.config.target}: {objection}")
        self._check = self.fusion.check or Check(
            status="not_run", detail="there are no inputs to run it on"
        )
        self._raised = {opset(self.model): self.model}
        self._too_old, names = too_old, (node.name or "" for node in self.model.graph.all_nodes())
        # The nodes that have to compute in float, with the reason.
        self.limits = dict.fromkeys(
            names if too_old else (), "the model's opset could not be raised"
        )

    def _fuse(self, prepared: ir.Model) -> tuple[ir.Model, FusionRecord]:
        """An excluded node is not merged into a layer, unless a wildcard excludes them both.

        Any other node that it becomes a part of is excluded in its place. And nothing is folded
        into a head that holds a copy of a table, since the two are to share their codes.
        """
        self.unfolded: set[str] = set()
        settings = self._config.fusion
        update = {
            "disable": (*settings.disable, *_LATE_RULES),
            "max_opset": settings.max_opset or self.target.max_opset,
        }
        settings = settings.model_copy(update=update)
        heads, untied = _tied_heads(prepared), set[str]()
        while True:
            keep_out_of_fusion(prepared, self.unfolded | untied)
            fused, record = verified(self._reference, prepared, settings, self._lower)
            self._heirs, self._layers = self._last_heirs, layer_names(fused)
            merged = {
                name: heir
                for name, heir in self._heirs.items()
                if self._exclusion(name)
                if exact(name) in self._config.exclude or not self._exclusion(heir)
            }
            into_layers = {name for name, heir in merged.items() if heir in self._layers}
            lost = heads and (heads & self._layers) - _tied_heads(fused)
            if into_layers <= self.unfolded and lost <= untied:
                break
            untied |= lost
            self.unfolded |= into_layers
        self.exclusions: Edits = {
            heir: {"float_reason": self._exclusion(name)} for name, heir in merged.items()
        }
        return fused, record

    def _exclusion(self, name: str) -> str | None:
        return exclusion(self._config, [name])

    def _has_usual_settings(self, name: str) -> bool:
        return not (self._exclusion(name) or any(sections_for(self._config, [name], ())))

    def _lower(self, model: ir.Model) -> ir.Model:
        self._last_heirs = heirs_in(model)
        keep_out_of_fusion(model, ())
        self._widened = float16.widen(model)
        self.halves = self._uncovered | self._widened
        conv = NodeSettings.of(self._config, (), ["Conv"])
        lower_batch_norms(model, conv, self.target)
        if self._is_fitted and self._config.bits.are_4_bit_weights:
            unpack_attention(model, self._has_usual_settings)
        for lower in self.target.lowerings:
            lower(model)
        return model

    def at(self, version: int) -> ir.Model:
        """The model at the opset that a plan turns out to need, checked again."""
        if self._too_old and version == PER_CHANNEL_OPSET:
            return self.model
        if (version := max(version, opset(self.model))) not in self._raised:
            self._raised[version] = raise_opset(self.model, version)
            if self._reference and self._check.status == "equal":
                self._check = self._reference.check(self._raised[version])
        return self._raised[version]

    def finished(self, quantized: ir.Model) -> ir.Model:
        """With those of the target's late rules that the config has not switched off."""
        if self.target.spells_gelu and self._first_opset <= OLD_OPSET:
            without_gelu(quantized)
        rules = [x for x in selected(self._config.fusion) if x.name in self.target.late_rules]
        anchors = [anchor for rule in rules for anchor in rule.anchors]
        if not any(is_op(node, *anchors) for node in quantized.graph.all_nodes()):
            return quantized
        return fuse(quantized, Fusion.model_validate({"rules": [rule.name for rule in rules]}))[0]

    def task(self, job: Job) -> Task:
        """What the original does, going by the batch that it was checked on."""
        assert self._reference is not None
        names, first = (
            {v.name for v in job.source.model.graph.outputs},
            next(iter(self._reference.outputs)),
        )
        for name in first.keys() - names:
            del first[name]
        return task_of(job, self._reference.batches[0], first)

    def verdicts(self) -> Iterator[Verdict]:
        """A failure, if the model no longer equals the original."""
        if self._check.status == "different":
            remedy = "This is a fault of quantcli; please report it."
            if rule := self._check.rule_at_fault:
                remedy = f"Set `fusion: {{disable: {rule}}}`, the rule at fault."
            note = f"before quantizing, {self._check.detail}. {remedy}"
            yield Verdict(gate="same_outputs", passed=False, note=note)

    def warnings(self) -> Iterator[str]:
        check = self._check
        if check.status == "not_run":
            yield f"The prepared model was not checked against the original: {check.detail}."
        if check.stepwise:
            yield f"The model amplifies any rounding, so its drift looks large: {check.detail}."
        if is_random(self.model):
            yield "The model draws random numbers; drift is measured with equal seeds."
        if self._too_old:
            yield f"Weights are stored in 8 bits, but all layers compute in float. {self._too_old}"
        if self._widened:
            yield "The model keeps its float16 inputs and outputs, but now computes in float32."


def _tied_heads(model: ir.Model) -> set[str]:
    return {head.node.name or "" for table in find_tables(model)[0] for head in table.tied}
