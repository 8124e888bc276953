"""The statistics that a method can ask for, and how each is accumulated."""

import zlib
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

import numpy as np
import onnx_ir as ir

from quantcli.graph.layers.patches import Window, sample_rows
from quantcli.graph.storage import ScratchFile, StoredTensor
from quantcli.numerics.arrays import UNBOUNDED, Array, Span
from quantcli.numerics.statistics import FOLDS, ChannelStatistics, Histogram, Limits, Statistic
from quantcli.quantize.plan.plan import LayerPlan, Quantizer
from quantcli.quantize.transforms.transform import Transform

S = TypeVar("S")
_CHANNEL_VALUES = 128
# A layer gets this many rows for each input that an output sums over, within limits. Where rows are
# narrow, it gets more for little cost. More rows give a little more accuracy from a much longer
# run; `make bench` shows both.
_ROWS_PER_K, _FEWEST_ROWS, _MOST_ROWS = 3, 256, 2048
_CHEAP_ROWS, _CHEAP_VALUES = 4096, 1 << 19
# Rounding to 4 bits gains most from rows.
_ROWS_AT_4_BITS = 4096
_MOST_VALUES = 1 << 25
_BUFFERED_BYTES = 1 << 18


@dataclass(frozen=True)
class Position:
    """Which batch of a pass a tensor comes from."""

    index: int
    batches: int
    # Rows come from every so many batches only, which bounds the cost of running those again.
    stride: int
    seed: int

    def quota(self, limit: int, taken: int) -> int:
        """How many more to take now, so that `limit` are spread evenly over the pass."""
        if self.index % self.stride:
            return 0
        return limit * (self.index // self.stride + 1) // -(-self.batches // self.stride) - taken

    def rng(self, key: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(key.encode()), self.index])


class Request(Protocol[S]):
    """Requests with equal keys are answered by the same statistic."""

    @property
    def statistic(self) -> type[S]: ...

    @property
    def tensor(self) -> str: ...

    @property
    def key(self) -> str: ...

    def add(self, statistic: S, x: Array, position: Position) -> None: ...


@dataclass(frozen=True)
class Values:
    """The histogram of what a quantizer quantizes."""

    statistic: ClassVar = Histogram
    tensor: str
    useful: Span = UNBOUNDED
    transform: Transform | None = None

    @classmethod
    def of(cls, quantizer: Quantizer, transform: Transform | None = None) -> "Values":
        return cls(quantizer.tensor, quantizer.useful, transform)

    @property
    def key(self) -> str:
        return repr(("values", self.tensor, self.useful, self.transform and self.transform.key))

    def add(self, statistic: Histogram, x: Array, position: Position) -> None:
        if self.transform is None:
            statistic.add(x, self.useful)
        else:
            statistic.add(self.transform.apply(x.clip(*self.useful)))


@dataclass(frozen=True)
class Channels:
    """Each channel's extremes and moments."""

    statistic: ClassVar = ChannelStatistics
    tensor: str
    axis: int

    @property
    def key(self) -> str:
        return repr(("channels", self.tensor, self.axis))

    def add(self, statistic: ChannelStatistics, x: Array, position: Position) -> None:
        keep = position.quota(_CHANNEL_VALUES, len(statistic.sample))
        fold = position.index * min(FOLDS, position.batches) // position.batches
        statistic.add(x, self.axis, keep, position.rng(self.key), fold)


@dataclass(frozen=True)
class Extremes:
    statistic: ClassVar = Limits
    tensor: str

    @property
    def key(self) -> str:
        return repr(("extremes", self.tensor))

    def add(self, statistic: Limits, x: Array, position: Position) -> None:
        statistic.add(x)


class RowSample(Statistic):
    """Rows on disk. A layer's Hessian is formed from them when its turn comes."""

    def __init__(self) -> None:
        self._file = ScratchFile()
        self._pending = bytearray()
        self.count = self.width = 0
        # For each draw: the batch, the size of its tensor, and how many rows were taken.
        self.draws: list[tuple[int, int, int]] = []

    def extend(self, rows: Array) -> None:
        self._pending += np.ascontiguousarray(rows, np.float32).reshape(-1).view(np.uint8).data
        self.count, self.width = self.count + len(rows), rows.shape[1]
        if len(self._pending) >= _BUFFERED_BYTES:
            self._flush()

    def arrays(self) -> dict[str, Array]:
        return {"rows": self.read(), "draws": np.array(self.draws, int)}

    def restore(self, arrays: dict[str, Array]) -> None:
        self.extend(arrays["rows"])
        self.draws = list(map(tuple, arrays["draws"].tolist()))

    def _flush(self) -> None:
        with self._file.open() as file:
            file.write(self._pending)
        self._pending = bytearray()

    def read(self) -> Array:
        self._flush()
        shape = self.count, self.width
        return StoredTensor(self._file.path, 0, ir.DataType.FLOAT, shape).numpy()


@dataclass(frozen=True)
class Rows:
    """At most `limit` of the rows that a layer multiplies, spread evenly over the data."""

    statistic: ClassVar = RowSample
    tensor: str
    window: Window | None
    limit: int

    @classmethod
    def of(cls, planned: LayerPlan) -> "Rows":
        layer, depth = planned.layer, planned.layer.depth
        cheap = min(_CHEAP_ROWS, _CHEAP_VALUES // (depth * layer.groups))
        limit = max(min(_ROWS_PER_K * depth, _MOST_ROWS), cheap, _FEWEST_ROWS)
        if planned.is_among_4_bit_weights:
            limit = _ROWS_AT_4_BITS
        limit = min(limit, max(_MOST_VALUES // (depth * layer.groups), _FEWEST_ROWS))
        return cls(layer.input.name or "", layer.window, limit)

    @property
    def key(self) -> str:
        return repr(("rows", self.tensor, self.window, self.limit))

    def add(self, statistic: RowSample, x: Array, position: Position) -> None:
        if x.size and (quota := position.quota(self.limit, statistic.count)) > 0:
            rows = sample_rows(x, self.window, quota, position.rng(self.key))
            statistic.extend(rows)
            statistic.draws.append((position.index, x.size, len(rows)))
