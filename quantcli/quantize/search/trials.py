"""What the searches of `--tune` share: a way to build trial models, a count and a deadline."""

import time
from collections.abc import Collection

import onnx_ir as ir

from quantcli.quantize.engine import Engine
from quantcli.quantize.methods import load_methods
from quantcli.quantize.methods.method import Refitting
from quantcli.quantize.search.levels import FLOAT, WIDE_ACTIVATIONS, Levels, raised


class Trials:
    """Refitting would solve every layer anew for each trial, so `quick` leaves it out."""

    def __init__(self, engine: Engine, methods: Collection[str], seconds: float) -> None:
        every = load_methods()
        self.engine, self.methods = engine, frozenset(methods)
        self.quick = frozenset(x for x in methods if not isinstance(every[x], Refitting))
        self.plan = engine.plan(engine.settings, methods)
        # The most exact level that a layer can have.
        self.top = WIDE_ACTIVATIONS if self.plan.target.all_integer else FLOAT
        self.count, self.timed_out, self.deadline = 0, False, time.monotonic() + seconds

    def build(self, levels: Levels, thorough: bool = False) -> ir.Model:
        methods = self.methods if thorough else self.quick
        return self.engine.build(raised(self.engine.settings, self.spread(levels)), methods)

    def spread(self, levels: Levels) -> Levels:
        """If all is on integers, an operator goes with the last layer before it, or the first."""
        if not (self.plan.target.all_integer and self.plan.layers):
            return levels
        layers = {planned.layer.name for planned in self.plan.layers}
        operators = {operator.name for operator in self.plan.operators}
        found, last = dict(levels), self.plan.layers[0].layer.name
        for name in self.engine.settings.nodes:
            last = name if name in layers else last
            if name in operators and last in levels:
                found[name] = levels[last]
        return found

    def has_time(self) -> bool:
        self.timed_out = self.timed_out or time.monotonic() > self.deadline
        return not self.timed_out
