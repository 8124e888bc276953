"""What `calibrate` did, as the report tells it."""

from collections.abc import Sequence
from typing import Any, Self

from quantcli.system.record import Record

# The reason of a region that was moved off integer kernels for speed.
NO_FASTER = "integers would be no faster, with the conversions around it"
# How the reasons start of a node without weights, of one that float16 does not suit, and of the
# small products that two of the methods add.
WEIGHTLESS = "it multiplies two activations, and has no weight"
IN_FLOAT32 = "in float32, as"
OUTLIERS = "it takes outlier channels past the quantizer"
ROTATES = "it spreads the peaks of single channels before the quantizer"


class HistogramRecord(Record):
    """Counts in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: tuple[int, ...]


class ActivationRecord(Record):
    """One statically quantized tensor. `low` and `high` are the ends of its grid."""

    name: str
    dtype: str
    scale: float
    zero_point: int
    low: float
    high: float
    observer: str
    clipped: float
    """The share of calibration values outside the grid."""
    sqnr_db: float
    histogram: HistogramRecord
    alpha_before: float | None = None
    alpha_after: float | None = None


class WeightRecord(Record):
    """One quantized weight."""

    dtype: str
    granularity: str
    scale_min: float
    scale_max: float
    sqnr_db: float


class LayerRecord(Record):
    """One quantized layer. `input` is missing where activations are float or scaled at run time."""

    name: str
    op_type: str
    weight: WeightRecord
    input: ActivationRecord | None
    output: ActivationRecord | None
    sqnr_db: float
    """The layer's own error, estimated from its quantizers as if its input were exact."""
    methods: tuple[str, ...] = ()


class FloatRecord(Record):
    """A layer that stays in float."""

    name: str
    op_type: str
    reason: str

    @property
    def is_routine(self) -> bool:
        """Whether it is usual, and leaves a user nothing to do."""
        return self.reason.startswith((WEIGHTLESS, IN_FLOAT32, OUTLIERS, ROTATES))


class MethodRecord(Record):
    """One accuracy method, and the change in output SQNR on samples that it was not fitted to."""

    name: str
    kept: bool
    gain_db: float | None
    note: str = ""


class RegionRecord(Record):
    """A table, or a layer with any `others` that read its weight, and the scheme that it has."""

    name: str
    others: tuple[str, ...] = ()
    scheme: str
    reason: str | None = None
    """Why that is not the config's scheme, if it is not."""
    alone_db: float | None = None
    """The output's SQNR if only this region had the config's scheme, where that was measured."""


class AimRecord(Record):
    """The search of a run that leaves the schemes open. Figures are of the validation samples."""

    aim_db: float
    reached_db: float
    fastest_db: float | None
    """What the fastest model reached, if that was given up."""
    time_ratio: float
    """The result's estimated time, over the fastest model's."""


class RankRecord(Record):
    """The output SQNR with only this region quantized, or an estimate, and any new scheme."""

    name: str
    sqnr_db: float
    raised_to: str | None


class TuneRecord(Record):
    """The mixed-precision search."""

    met: bool
    """Whether the result passed."""
    conflict: tuple[str, ...] = ()
    """If not, the gates that no trial could meet together."""
    timed_out: bool
    trials: int
    ranking: tuple[RankRecord, ...]
    config_file: str | None
    float_kernels: tuple[str, ...] = ()
    """The layers that were moved to float kernels. Their weights are still stored in 8 bits."""
    latency_ratio: float | None = None
    """Under a latency gate, the search's own timing of its answer."""

    @classmethod
    def joined_fields(cls, records: Sequence[Self]) -> dict[str, Any]:
        return {
            "conflict": tuple(dict.fromkeys(gate for x in records for gate in x.conflict)),
            "timed_out": any(record.timed_out for record in records),
            "trials": sum(record.trials for record in records),
            "latency_ratio": None,
        }


class CacheRecord(Record):
    """Counts of statistics. Those that were `rebuilt` had been stored, but were damaged."""

    reused: int
    collected: int
    rebuilt: int


class CalibrationRecord(Record):
    """Layers are in graph order."""

    samples: int
    """How many samples the statistics came from."""
    steering_samples: int
    """How many further samples choices were judged on."""
    cache: CacheRecord | None
    layers: tuple[LayerRecord, ...]
    activations: tuple[ActivationRecord, ...]
    """Quantized tensors that are neither the input nor the output of a layer."""
    left_in_float: tuple[FloatRecord, ...]
    methods: tuple[MethodRecord, ...]
    regions: tuple[RegionRecord, ...] = ()
    aim: AimRecord | None = None
    tune: TuneRecord | None = None

    @classmethod
    def joined_fields(cls, records: Sequence[Self]) -> dict[str, Any]:
        caches = [dict(record.cache) for record in records if record.cache]
        totals = {key: sum(cache[key] for cache in caches) for key in CacheRecord.model_fields}
        return {
            "cache": CacheRecord(**totals) if caches else None,
            "samples": sum(record.samples for record in records),
            "steering_samples": sum(record.steering_samples for record in records),
            "aim": None,
        }
