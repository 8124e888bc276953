"""The stages on one float model. Each remembers its results, so a search repeats little."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import cache

import onnx_ir as ir

from quantcli.config.schema import Config
from quantcli.evaluate.tasks.task import Task, Usage
from quantcli.quantize.cost import Costs
from quantcli.quantize.embedding.finder import find_tables, table_names
from quantcli.quantize.embedding.record import EmbeddingRecord
from quantcli.quantize.emit.graph import emit, emit_tables
from quantcli.quantize.in_order import solve_in_order
from quantcli.quantize.methods.method import Planning
from quantcli.quantize.plan.plan import Plan
from quantcli.quantize.plan.planner import make_plan, plan_tables
from quantcli.quantize.plan.refusals import vetoes
from quantcli.quantize.prepare import float16
from quantcli.quantize.prepare.float_model import FloatModel
from quantcli.quantize.settings import Edits, Settings, resolve_settings
from quantcli.quantize.solve.solver import Solution, Solver
from quantcli.quantize.solve.tables import SolvedTable
from quantcli.quantize.statistics.collect import Collector, Observing


class Engine:
    """Methods are given by name."""

    def __init__(
        self, floats: FloatModel, config: Config, observing: Observing, task: Task | None
    ) -> None:
        self._floats, self._observing, model = floats, observing, floats.model
        self.float_model = model
        # Those that a pattern in the config may fit.
        self.names = [*(node.name or "" for node in model.graph.all_nodes()), *table_names(model)]
        self._tables, self._not_tables = (
            find_tables(model) if floats.target.encodes_tables else ([], [])
        )
        usage = task.usage if task else Usage()

        def resolved(config: Config) -> Settings:
            settings = replace(resolve_settings(config, model, self._tables), usage=usage)
            return settings.computing_in_float(floats.limits)

        self.settings = resolved(config).edited(floats.exclusions)
        self.draft = self._draft(self.settings)
        # A layer's own settings change neither the graph that the others are observed in, nor the
        # price of added nodes. So a tuned config gives the same model as the search did.
        usual = self._draft(resolved(config.model_copy(update={"overrides": (), "exclude": ()})))
        tensors = [x.tensor for x in usual.quantizers]
        tensors += [
            planned.layer.input.name or "" for planned in usual.layers if planned.is_observed
        ]
        tensors += [name for planned in usual.tables for name in planned.static_heads.values()]
        twins = {leading.tensor: own.tensor for own, leading in usual.twins.items()}
        self._collector = Collector(model, observing, tensors, twins)
        self._usual, self.costs = usual, Costs(usual, self._collector)
        self._solver = Solver(self._collector, self.costs, observing)
        self._bases: dict[Hashable, ir.Model] = {}
        self._fitted: dict[Hashable, Solution] = {}
        self.edits = cache(self._edits)

    def _draft(self, settings: Settings) -> Plan:
        return make_plan(self._floats.model, self._tables, settings, bool(self._observing.batches))

    def _edits(self, name: str) -> Edits:
        method = self._solver.methods[name]
        return method.edits(self._usual) if isinstance(method, Planning) else {}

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
        model = self._floats.finished(emit(self._base(solution), solution))
        float16.narrow(model, self._floats.halves)
        return model

    def build(self, settings: Settings, methods: Collection[str]) -> ir.Model:
        return self.emit(self.solve(self.plan(settings, methods), methods))

    def table(self, name: str, settings: Settings, methods: Collection[str]) -> SolvedTable:
        return self._solver.table(self._plan_of_table(name, settings).tables[0], methods)

    def with_table(self, name: str, settings: Settings, methods: Collection[str]) -> ir.Model:
        """The float model with only this table compressed."""
        plan, solved = self._plan_of_table(name, settings), self.table(name, settings, methods)
        return emit_tables(self._floats.at(plan.opset), plan, {name: solved}, {})

    def _plan_of_table(self, name: str, settings: Settings) -> Plan:
        tables = [table for table in self._tables if table.name == name]
        return Plan(settings.target, *plan_tables(tables, settings, self.float_model.graph))

    def tables(self, plan: Plan, methods: Collection[str] = ()) -> EmbeddingRecord:
        records = tuple(self._solver.table(planned, methods).record for planned in plan.tables)
        return EmbeddingRecord(tables=records, skipped=(*plan.skipped_tables, *self._not_tables))
