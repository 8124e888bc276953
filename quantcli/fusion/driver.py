"""Apply the rules until none has anything left to do."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from quantcli.config.fusion import Fusion
from quantcli.fusion.prepare import is_protected
from quantcli.fusion.record import FusionRecord, NearMatch, RuleCount
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.fusion.rules import selected
from quantcli.graph.edit import is_op, opset
from quantcli.graph.opset import raise_opset
from quantcli.graph.shapes import infer_shapes
from quantcli.system.errors import ModelError

_HEIRS = "quantcli.heirs"


def fuse(model: ir.Model, settings: Fusion) -> tuple[ir.Model, FusionRecord]:
    """A fused copy of a prepared model, and the record of what was done and declined."""
    run = _Run(model.clone(), selected(settings), settings.max_opset)
    run.settle()
    record = FusionRecord(
        rules=tuple(RuleCount(rule=rule.name, count=run.counts[rule.name]) for rule in run.rules),
        declined=tuple((run.declined_for_opset | run.declined).values()),
        nodes_before=count_nodes(model),
        nodes_after=count_nodes(run.model),
        opset_before=opset(model),
        opset_after=opset(run.model),
        opset_raised_by=tuple(sorted(run.raised_by)),
    )
    run.model.meta[_HEIRS] = run.heirs
    return run.model, record


def heirs_in(fused: ir.Model) -> dict[str, str]:
    """For a model that `fuse` has just given: the node that each of the others was merged into."""
    merges: dict[str, str] = fused.meta[_HEIRS]
    present = {node.name for node in fused.graph.all_nodes()}
    last: dict[str, str] = {}
    for name, heir in reversed(merges.items()):
        last[name] = heir if heir in present else last.get(heir, heir)
    return {name: heir for name, heir in last.items() if name not in present and heir in present}


def count_nodes(model: ir.Model) -> int:
    """The nodes of every graph, without Constants."""
    return sum(not is_op(node, "Constant") for node in model.graph.all_nodes())


class _NoOpset(Declined):
    """The edit needs an opset that the model may not or cannot have."""


class _Run:
    def __init__(self, model: ir.Model, rules: Sequence[Rule], max_opset: int | None) -> None:
        self.rewriter = Rewriter(model)
        self.rules = rules
        self.max_opset = max_opset
        self.counts: Counter[str] = Counter()
        self.declined: dict[tuple[str, str], NearMatch] = {}
        # Later rules may take such a pattern apart, so this refusal is kept for good.
        self.declined_for_opset: dict[tuple[str, str], NearMatch] = {}
        # Each node that an edit removed, with the one that took on its work, in order.
        self.heirs: dict[str, str] = {}
        self.raised_by: set[str] = set()
        self._wanted: dict[str, int] = {}
        self._unreachable: dict[int, str] = {}

    @property
    def model(self) -> ir.Model:
        return self.rewriter.model

    def settle(self) -> None:
        """Run rounds until one changes nothing; its refusals are those that still hold."""
        while True:
            before = self.counts.total()
            for stage in Stage:
                self._run_stage(stage)
            if self.counts.total() == before:
                break
            infer_shapes(self.model)
            self.declined.clear()

    def _run_stage(self, stage: Stage) -> None:
        rules = [rule for rule in self.rules if rule.stage == stage]
        anchors = {op_type for rule in rules for op_type in rule.anchors}
        while rules:
            before = self.counts.total()
            for node in [n for n in self.model.graph.all_nodes() if n.op_type in anchors]:
                self._try(node, rules)
            for rule in rules:
                self.counts[rule.name] += rule.sweep(self.rewriter)
                self.rewriter.take_merges()  # a sweep makes many edits, and merges no work
            if self._wanted:
                self._raise_opset()
            elif self.counts.total() == before:
                return

    def _try(self, node: ir.Node, rules: Sequence[Rule]) -> None:
        for rule in rules:
            if node.graph is None or node.domain != "":
                return
            if node.op_type not in rule.anchors or is_protected(node):
                continue
            try:
                edit = rule.match(node)
                if edit is not None and self._is_ready(rule, edit):
                    edit.apply(self.rewriter)
                    self.heirs |= self.rewriter.take_merges()
                    self.counts[rule.name] += 1
            except Declined as refusal:
                name = node.name or ""
                kept = self.declined_for_opset if isinstance(refusal, _NoOpset) else self.declined
                kept[rule.name, name] = NearMatch(rule=rule.name, node=name, reason=str(refusal))

    def _is_ready(self, rule: Rule, edit: Edit) -> bool:
        """Whether the opset allows the edit now. If it may rise, that is noted for later."""
        if edit.opset <= opset(self.model):
            return True
        if self.max_opset is not None and edit.opset > self.max_opset:
            raise _NoOpset(f"it needs opset {edit.opset}, and max_opset is {self.max_opset}")
        if edit.opset in self._unreachable:
            raise _NoOpset(f"it needs opset {edit.opset}. {self._unreachable[edit.opset]}")
        self._wanted[rule.name] = max(edit.opset, self._wanted.get(rule.name, 0))
        return False

    def _raise_opset(self) -> None:
        version = max(self._wanted.values())
        try:
            self.rewriter = Rewriter(raise_opset(self.model, version))
            self.raised_by.update(self._wanted)
        except ModelError as error:
            self._unreachable[version] = str(error).rstrip(".")
        self._wanted.clear()
