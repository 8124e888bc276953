"""What a method is. Its base class says at which stage of `solve` it acts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from quantcli.numerics.arithmetic import QParams
from quantcli.numerics.arrays import Array
from quantcli.numerics.hessian import Hessian, factorise, parts
from quantcli.numerics.products import product
from quantcli.quantize.cost import Costs
from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer
from quantcli.quantize.settings import Edits
from quantcli.quantize.solve.weights import WeightQParams
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Request, Rows
from quantcli.quantize.transforms.proposal import Proposal
from quantcli.quantize.transforms.transform import Transform


class Method:
    """It is kept unless the validation set shows that it does harm."""

    needs_data: ClassVar = False
    # If not, it is tried only for the tasks that name it.
    is_usual: ClassVar = True
    # A method that costs speed has to gain this much.
    least_gain_db: ClassVar[float] = -math.inf

    def __init__(self, name: str) -> None:
        self.name = name
        self.known: dict[Hashable, Any] = {}  # results that the next plan may use again

    def statistics(self, plan: Plan) -> Iterable[Request[Any]]:
        """What the collector has to gather before the method is called."""
        return ()

    def is_worth_trying(self, db: float) -> bool:
        """Whether it suits a model that earlier methods brought to `db`."""
        return True


class Planning(Method, ABC):
    """Before the plan: changes the settings of some nodes."""

    @abstractmethod
    def edits(self, draft: Plan) -> Edits:
        """None, if the method has nothing to work on."""


class Transforming(Method, ABC):
    """Before ranges are chosen: changes the units of activations."""

    @abstractmethod
    def transform(
        self, plan: Plan, collector: Collector, costs: Costs, earlier: Mapping[Quantizer, Proposal]
    ) -> dict[Quantizer, Proposal]:
        """Proposals that add to, or replace, those of `earlier` methods."""


class Inputs:
    """A layer's input rows, in transformed units. Layers that read one tensor share them.

    `exact` are the float model's, as [G, R, K]. `seen` are the same rows in the model that is
    quantized up to this layer, if that is being run.
    """

    def __init__(
        self,
        exact: Array,
        seen: Array | None,
        flat: Array | None,
        centred: bool,
        threads: int,
        is_coarse: bool = False,
    ) -> None:
        self._is_coarse = is_coarse
        self.exact, self.seen, self.flat, self._centred = exact, seen, flat, centred
        self.threads = threads
        self._hessian: Hessian | None = None

    def hessians(self, partners: Array | None) -> Iterator[Hessian]:
        rows = self.exact if self.seen is None else self.seen
        for inputs in parts(rows.shape[2], partners):
            if self._hessian is None or len(self._hessian.order) < rows.shape[2]:
                self._hessian = None  # before the next takes as much memory
                self._hessian = factorise(
                    rows, inputs, self._centred, self.threads, self._is_coarse
                )
            yield self._hessian


@dataclass(frozen=True, eq=False)
class Problem:
    """One layer between transformed tensors."""

    planned: LayerPlan
    matrix: Array
    bias: Array | None
    input_qparams: QParams | None
    output_transform: Transform | None
    inputs: Inputs

    @cached_property
    def output(self) -> Array:
        """The float layer's, without its bias."""
        return product(self.inputs.exact, self.matrix, self.inputs.threads)

    def hessians(self) -> Iterator[Hessian]:
        return self.inputs.hessians(self.planned.layer.partners())


class Fitting(Method):
    """Fits one layer at a time to its input rows."""

    needs_data = True

    def statistics(self, plan: Plan) -> Iterable[Request[Any]]:
        return (Rows.of(planned) for planned in plan.layers if planned.layer.is_plain)


class Rounding(Fitting, ABC):
    """After the weight's scales are chosen: picks its codes."""

    @abstractmethod
    def importance(self, depth: int, hessians: Iterable[Hessian]) -> Array:
        """What a rounding error costs at each of the K inputs, for the choice of scales."""

    @abstractmethod
    def round(self, matrix: Array, qparams: WeightQParams, hessians: Iterable[Hessian]) -> Array:
        """The codes, as [G, K, N]."""


class Correcting(Fitting, ABC):
    """After rounding: adds to the bias."""

    @abstractmethod
    def correct(self, problem: Problem, rounded: Array, earlier: Array) -> Array:
        """What to add in place of `earlier`, as [G, 1, N]. The codes stand for `rounded`."""


class Refitting(Correcting, ABC):
    """Before the weight's scales are chosen: changes it, going by the partly quantized model.

    Layers are then solved in order.
    """

    def takes(self, plan: Plan, planned: LayerPlan) -> bool:
        """A layer that it does not take is solved apart from the others, which is quicker."""
        return True

    @abstractmethod
    def refit(self, problem: Problem) -> Array:
        """The matrix to round."""
