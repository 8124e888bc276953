"""What `calibrate` did, as the report tells it."""

from quantcli.system.record import Record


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


class MethodRecord(Record):
    """One accuracy method, and the change in output SQNR on samples that it was not fitted to."""

    name: str
    kept: bool
    gain_db: float | None
    note: str = ""


class RankRecord(Record):
    """The output SQNR with only this layer quantized, or an estimate, and its new level."""

    name: str
    sqnr_db: float
    raised_to: str | None


class TuneRecord(Record):
    """The mixed-precision search."""

    met: bool
    timed_out: bool
    trials: int
    ranking: tuple[RankRecord, ...]
    config_file: str | None
    float_kernels: tuple[str, ...] = ()
    """The layers that were faster in float. Their weights are still stored in 8 bits."""
    latency_ratio: float | None = None
    """Under a latency gate, the search's own timing of its answer."""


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
    tune: TuneRecord | None = None
