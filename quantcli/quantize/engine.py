"""The stages on one float model. Each remembers its results, so a search repeats little."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import cache
from itertools import chain

import onnx_ir as ir

from quantcli.config.matching import check_patterns
from quantcli.evaluate.job import Job
from quantcli.evaluate.tasks.task import Task
from quantcli.quantize.cost import Costs
from quantcli.quantize.embedding.finder import find_tables, table_names
from quantcli.quantize.embedding.record import EmbeddingRecord
from quantcli.quantize.emit.graph import emit, emit_tables
from quantcli.quantize.in_order import solve_in_order
from quantcli.quantize.methods.method import Planning
from quantcli.quantize.plan.plan import Plan
from quantcli.quantize.plan.planner import make_plan
from quantcli.quantize.plan.refusals import vetoes
from quantcli.quantize.prepare import float16
from quantcli.quantize.prepare.float_model import FloatModel
from quantcli.quantize.settings import Edits, Settings, resolve_settings
from quantcli.quantize.solve.solver import Solution, Solver
from quantcli.quantize.statistics.collect import Collector, Observing


def _names(model: ir.Model) -> list[str]:
    return [*(node.name or "" for node in model.graph.all_nodes()), *table_names(model)]


class Engine:
    """Methods are given by name."""

    def __init__(
        self, floats: FloatModel, job: Job, observing: Observing, task: Task | None
    ) -> None:
        config = job.config
        self._floats, self._observing, model = floats, observing, floats.model
        self.float_model = model
        names = (_names(each) for each in (model, *job.siblings))
        check_patterns(config, chain.from_iterable(names))
        self._tables, self._not_tables = (
            find_tables(model) if floats.target.tables == "decoder" else ([], [])
        )
        self.settings = resolve_settings(config, model, self._tables)
        if task is not None:
            self.settings = replace(
                self.settings, has_rare_peaks=task.has_rare_peaks, decodes=task.decodes
            )
        self.settings = self.settings.computing_in_float(floats.limits)
        self.draft = self._draft(self.settings)
        # Raising a layer's precision must not change the graph that the others are observed in.
        plain = config.model_copy(update={"overrides": (), "exclude": ()})
        usual = self._draft(
            resolve_settings(plain, model, self._tables).computing_in_float(floats.limits)
        )
        tensors = [x.tensor for x in usual.quantizers]
        tensors += [
            planned.layer.input.name or "" for planned in usual.layers if planned.is_observed
        ]
        tensors += [name for planned in usual.tables for name in planned.static_heads.values()]
        twins = {leading.tensor: own.tensor for own, leading in usual.twins.items()}
        self._collector = Collector(model, observing, tensors, twins)
        self.costs = Costs(self.draft, self._collector)
        self._solver = Solver(self._collector, self.costs, observing)
        self._bases: dict[Hashable, ir.Model] = {}
        self._fitted: dict[Hashable, Solution] = {}
        self.edits = cache(self._edits)

    def _draft(self, settings: Settings) -> Plan:
        return make_plan(self._floats.model, self._tables, settings, bool(self._observing.batches))

    def _edits(self, name: str) -> Edits:
        method = self._solver.methods[name]
        return method.edits(self.draft, self.costs) if isinstance(method, Planning) else {}

    def excluded(self, name: str) -> list[str]:
        """The nodes that this method leaves in float."""
        return [node for node, fields in self.edits(name).items() if "float_reason" in fields]

    def observe(self, methods: Collection[str]) -> None:
        """Gather in one pass what these methods will ask for."""
        self._collector.gather(self._solver.requests(self.draft, methods))

    def plan(self, settings: Settings, methods: Collection[str]) -> Plan:
        """Plan, collect, and plan again without the nodes that the statistics rule out."""
        for name in methods:
            settings = settings.edited(self.edits(name))
        while True:
            self._collector.gather(self._solver.requests(plan := self._draft(settings), methods))
            if not (reasons := vetoes(plan, self._collector)):
                return plan
            settings = settings.computing_in_float(reasons)

    def solve(self, plan: Plan, methods: Collection[str]) -> Solution:
        solution = self._solver.solve(plan, methods)
        if len(solution.layers) == len(plan.layers):
            return solution
        chosen = [method for name, method in self._solver.methods.items() if name in methods]
        key = frozenset(methods), plan.key
        if key not in self._fitted:
            self._fitted[key] = solve_in_order(
                self._base(solution), solution, self._solver, chosen, self._observing
            )
        return self._fitted[key]

    def _base(self, solution: Solution) -> ir.Model:
        """The float model with the solution's tables."""
        plan = solution.plan
        tables = ((x.key, solution.tables[x.table.name]) for x in plan.tables)
        if (key := (plan.opset, *tables)) not in self._bases:
            floats = self._floats.at(plan.opset)
            self._bases[key] = emit_tables(floats, plan, solution.tables, solution.heads)
        return self._bases[key]

    def emit(self, solution: Solution) -> ir.Model:
        model = emit(self._base(solution), solution)
        float16.narrow(model, self._floats.halves)
        return model

    def build(self, settings: Settings, methods: Collection[str]) -> ir.Model:
        return self.emit(self.solve(self.plan(settings, methods), methods))

    def tables(self, plan: Plan, methods: Collection[str] = ()) -> EmbeddingRecord:
        records = tuple(self._solver.table(planned, methods).record for planned in plan.tables)
        return EmbeddingRecord(tables=records, skipped=(*plan.skipped_tables, *self._not_tables))
