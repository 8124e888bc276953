"""One graph of a model, from its float form to the engine that quantizes it."""

from collections.abc import Sequence
from dataclasses import replace

from quantcli.config.matching import exact
from quantcli.data.fingerprint import fingerprint_batches
from quantcli.evaluate.job import VERSIONS, Job
from quantcli.evaluate.record import Measurements
from quantcli.model.runner import Runner
from quantcli.quantize.embedding.record import EmbeddingRecord
from quantcli.quantize.engine import Engine
from quantcli.quantize.plan.plan import Plan
from quantcli.quantize.prepare.float_model import FloatModel
from quantcli.quantize.samples import Samples
from quantcli.quantize.selection import Selection
from quantcli.quantize.statistics.cache import Cache
from quantcli.quantize.statistics.collect import Observing
from quantcli.quantize.validation import Validation
from quantcli.runtime.samples import Batch
from quantcli.system.files import settled


class Part:
    """`job` and `samples` are the graph's own. Its float form is checked on the first of `checked`.

    The nodes that are `unfolded` are kept out of fusion, as if the config excluded them.
    """

    def __init__(
        self,
        job: Job,
        samples: Samples,
        checked: Sequence[Batch],
        has_data: bool,
        unfolded: Sequence[str] = (),
    ) -> None:
        self._given = job, samples, checked, has_data
        self.unfolded, config = tuple(unfolded), job.config
        if unfolded:
            config = config.model_copy(update={"exclude": (*config.exclude, *map(exact, unfolded))})
        self.job, self.samples = replace(job, config=config), samples
        self.floats = FloatModel(self.job, checked, is_fitted=bool(samples.fitting))
        self.task = self.floats.task(self.job) if has_data else None
        self.cache = _cache(job, samples)
        self.observing = Observing(samples.fitting, job.runtime, config.seed, self.cache)
        self.engine = Engine(self.floats, config, self.observing, self.task)
        self.validation = None
        if self.task and samples.steering:
            self.validation = Validation(self.job, samples.steering, self.task)
        self.methods = Selection(self.engine, config, self.validation)

    @property
    def draft(self) -> tuple[Plan, EmbeddingRecord]:
        """Its plan before any statistics, and what would become of its tables."""
        return self.engine.draft, self.engine.tables(self.engine.draft)

    def as_it_is(self) -> Measurements:
        """The original measured against itself, which shows what gates could go by."""
        assert self.validation is not None
        return self.validation.measure(Runner.load(self.job.model, self.job.runtime, packed=False))

    def with_unfolded(self, names: Sequence[str]) -> "Part":
        return Part(*self._given, names)


def _cache(job: Job, samples: Samples) -> Cache | None:
    if job.config.cache is None:
        return None
    identity = fingerprint_batches(samples.fitting), repr(VERSIONS), job.runtime.provider
    return Cache(settled(job.config.cache), identity)
