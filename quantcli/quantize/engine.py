"""The stages on one float model. Each remembers its results, so a search repeats little."""

from collections.abc import Collection, Hashable
from functools import cache

import onnx_ir as ir

from quantcli.config.matching import check_patterns
from quantcli.config.schema import Config
from quantcli.graph.opset import raise_opset
from quantcli.numerics.arithmetic import INT8, qparams_for
from quantcli.quantize.embedding.finder import find_tables, table_names
from quantcli.quantize.embedding.record import EmbeddingRecord
from quantcli.quantize.emit.graph import emit, emit_tables
from quantcli.quantize.methods.method import Excluding
from quantcli.quantize.plan.plan import Plan, TablePlan
from quantcli.quantize.plan.planner import make_plan
from quantcli.quantize.plan.refusals import vetoes
from quantcli.quantize.prepare import float16
from quantcli.quantize.prepare.float_model import FloatModel
from quantcli.quantize.settings import Settings, resolve_settings
from quantcli.quantize.solve.solver import Solution, Solver
from quantcli.quantize.solve.tables import SolvedTable, solve_table
from quantcli.quantize.statistics.collect import Collector, Observing
from quantcli.quantize.statistics.requests import Values

# A head's input gets 14 bits, so it can spare one for values larger than those seen.
_HEADROOM = 2.0


class Engine:
    """Methods are given by name. Layers are observed behind the tables that the plan compresses."""

    def __init__(self, floats: FloatModel, config: Config, observing: Observing) -> None:
        self._floats, self._observing, model = floats, observing, floats.model
        check_patterns(
            config, [*(n.name or "" for n in model.graph.all_nodes()), *table_names(model)]
        )
        self._tables, self._not_tables = find_tables(model)
        self.settings = resolve_settings(config, model, self._tables)
        self.draft = self._draft(self.settings)
        # Raising a layer's precision must not change the graph that the others are observed in.
        plain = config.model_copy(update={"overrides": (), "exclude": ()})
        usual = self._draft(resolve_settings(plain, model, self._tables))
        self._usual = [x.tensor for x in usual.quantizers]
        self._usual += [planned.layer.input.name or "" for planned in usual.layers]
        self._heads = Collector(model, observing, ())
        self._solved_tables: dict[Hashable, SolvedTable] = {}
        self._bases: dict[Hashable, ir.Model] = {}
        self._solvers: dict[Hashable, Solver] = {}
        self.excluded = cache(self._excluded)

    def _draft(self, settings: Settings) -> Plan:
        return make_plan(self._floats.model, self._tables, settings, bool(self._observing.batches))

    def _excluded(self, name: str) -> dict[str, str]:
        solver = self._solver(self.draft)
        if not isinstance(method := solver.methods[name], Excluding):
            return {}
        solver.collector.gather(solver.requests(self.draft, [name]))
        return method.exclude(self.draft, solver.collector)

    def plan(self, settings: Settings, methods: Collection[str]) -> Plan:
        """Plan, collect, and plan again without the nodes that the statistics rule out."""
        for name in methods:
            settings = settings.without(self.excluded(name))
        while True:
            solver = self._solver(plan := self._draft(settings))
            solver.collector.gather(solver.requests(plan, methods))
            if not (reasons := vetoes(plan, solver.collector)):
                return plan
            settings = settings.without(reasons)

    def solve(self, plan: Plan, methods: Collection[str]) -> Solution:
        return self._solver(plan).solve(plan, methods)

    def emit(self, solution: Solution) -> ir.Model:
        self._floats.at(solution.plan.opset)
        model = emit(raise_opset(self._base(solution.plan), solution.plan.opset), solution)
        float16.narrow(model, self._floats.halves)
        return model

    def build(self, settings: Settings, methods: Collection[str]) -> ir.Model:
        return self.emit(self.solve(self.plan(settings, methods), methods))

    def tables(self, plan: Plan) -> EmbeddingRecord:
        records = tuple(self._table(planned).record for planned in plan.tables)
        return EmbeddingRecord(tables=records, skipped=(*plan.skipped_tables, *self._not_tables))

    def _table(self, planned: TablePlan) -> SolvedTable:
        if planned.key not in self._solved_tables:
            self._solved_tables[planned.key] = solve_table(planned)
        return self._solved_tables[planned.key]

    def _base(self, plan: Plan, opset: int = 0) -> ir.Model:
        """The float model with the plan's tables."""
        model = self._floats.at(opset)
        if (key := (id(model), *(x.key for x in plan.tables))) not in self._bases:
            wanted = {k: Values(x) for each in plan.tables for k, x in each.static_heads.items()}
            self._heads.gather(wanted.values())
            heads = {
                name: qparams_for(x.low * _HEADROOM, x.high * _HEADROOM, INT8)
                for name, request in wanted.items()
                if (x := self._heads[request]).finite and x.size
            }
            solved = {planned.table.name: self._table(planned) for planned in plan.tables}
            self._bases[key] = emit_tables(model, plan, solved, heads)
        return self._bases[key]

    def _solver(self, plan: Plan) -> Solver:
        if (key := tuple(planned.key for planned in plan.tables)) not in self._solvers:
            collector = Collector(self._base(plan), self._observing, self._usual)
            self._solvers[key] = Solver(collector, self._observing)
        return self._solvers[key]
