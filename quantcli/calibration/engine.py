"""One float model and its statistics, from which any number of quantized models can be made."""

from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from quantcli.calibration import float16, stem
from quantcli.calibration.batch_norm import lower_batch_norms
from quantcli.calibration.collect import Collector, Observing
from quantcli.calibration.emit import emit
from quantcli.calibration.plan import Plan
from quantcli.calibration.planner import make_plan
from quantcli.calibration.solve import Methods, Solution, Solver, requests
from quantcli.calibration.tables import with_compressed_tables
from quantcli.calibration.vetoes import vetoes
from quantcli.config.schema import Config
from quantcli.embedding.finder import decoder_nodes


@dataclass(frozen=True)
class Recipe:
    """Everything that a quantized model depends on, other than the float one and the data."""

    config: Config
    methods: Methods


class Engine:
    """Compresses the tables once, as `config` says. Recipes may then differ in their layers."""

    def __init__(self, fused: ir.Model, config: Config, observing: Observing) -> None:
        self.model, self.tables = with_compressed_tables(fused, config, observing)
        self._halves = float16.widen(self.model)
        self.widened = bool(self._halves)
        # Raising a layer's precision must not change the graph that the others are observed in.
        plain = config.model_copy(update={"overrides": (), "exclude": ()})
        lower_batch_norms(self.model, plain)
        self._decoders = frozenset(node.name or "" for node in decoder_nodes(self.model))
        usual = self._draft(plain)
        self.draft = usual if config == plain else self._draft(config)
        tensors = [site.tensor for site in usual.sites]
        tensors += [planned.layer.input.name or "" for planned in usual.layers]
        self.collector = Collector(self.model, observing, tensors)
        self._solver = Solver(self.collector, config.seed, observing.runtime.cores)

    def _draft(self, config: Config) -> Plan:
        """The plan, as far as it can be known without data."""
        return make_plan(self.model, config, self._decoders)

    @cached_property
    def stem(self) -> list[str]:
        """The layers that the method `float_stem` leaves in float."""
        self.collector.gather(requests(self.draft, frozenset()))
        return stem.stem_of(self.draft, self.collector)

    def solve(self, recipe: Recipe, skip: frozenset[str] = frozenset()) -> Solution:
        """Plan without the nodes in `skip` and those that the statistics rule out, and solve."""
        refused = dict.fromkeys(self.stem if "float_stem" in recipe.methods else (), stem.REASON)
        while True:
            plan = make_plan(self.model, recipe.config, self._decoders | skip, refused)
            self.collector.gather(requests(plan, recipe.methods))
            if not (more := vetoes(plan, self.collector)):
                return self._solver.solve(plan, recipe.methods)
            refused |= more

    def emit(self, solution: Solution) -> ir.Model:
        model = emit(self.model, solution)
        float16.narrow(model, self._halves)
        return model
