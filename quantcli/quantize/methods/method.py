"""What a method is. Its base class says at which stage of `solve` it acts."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from quantcli.numerics.arithmetic import QParams
from quantcli.numerics.arrays import Array
from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer
from quantcli.quantize.solve.weights import WeightQParams
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Request, Rows
from quantcli.quantize.transforms.proposal import Proposal
from quantcli.quantize.transforms.transform import Transform
from quantcli.targets.target import Target


class Method:
    """It is kept unless the validation set shows that it does harm."""

    needs_data: ClassVar = False
    # For a method that costs speed: it is tried last, and has to gain this much.
    least_gain_db: ClassVar[float | None] = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.known: dict[Hashable, Any] = {}  # results that the next plan may use again

    def statistics(self, plan: Plan) -> Iterable[Request[Any]]:
        """What the collector has to gather before the method is called."""
        return ()

    def is_worth_trying(self, target: Target, db: float) -> bool:
        """Whether a method that costs speed suits a model that has reached `db` without it."""
        return True


class Excluding(Method, ABC):
    """Before the plan: leaves some nodes in float."""

    @abstractmethod
    def exclude(self, draft: Plan, collector: Collector) -> dict[str, str]:
        """Names, each with its reason."""


class Transforming(Method, ABC):
    """Before ranges are chosen: changes the units of activations."""

    @abstractmethod
    def transform(
        self, plan: Plan, collector: Collector, earlier: Mapping[Quantizer, Proposal]
    ) -> dict[Quantizer, Proposal]:
        """Proposals that add to, or replace, those of `earlier` methods."""


@dataclass(frozen=True)
class Problem:
    """One layer between transformed tensors. `memo` is shared by the layers that read its input."""

    planned: LayerPlan
    matrix: Array
    qparams: WeightQParams
    transform: Transform | None
    input_qparams: QParams | None
    collector: Collector
    memo: dict[Hashable, Any]

    @cached_property
    def rows(self) -> Array:
        """Some of the float model's input rows, in their own units."""
        return self.collector[Rows.of(self.planned)].read()

    @cached_property
    def mean(self) -> Array | None:
        """The mean row, unless the rows are too few or not finite to fit anything to."""
        mean = self.rows.mean(0, keepdims=True) if len(self.rows) > 1 else None
        return mean if mean is not None and np.isfinite(mean).all() else None


class Fitting(Method):
    """Fits one layer at a time to its input rows."""

    needs_data = True

    def statistics(self, plan: Plan) -> Iterable[Request[Any]]:
        return (Rows.of(planned) for planned in plan.layers if planned.layer.is_plain)


class Rounding(Fitting, ABC):
    """After the weight's scales are chosen: picks its codes."""

    @abstractmethod
    def round(self, problem: Problem) -> Array:
        """The codes, as [G, K, N]."""


class Correcting(Fitting, ABC):
    """After rounding: adds to the bias."""

    @abstractmethod
    def correct(self, problem: Problem, codes: Array) -> Array:
        """One number for each output channel."""
