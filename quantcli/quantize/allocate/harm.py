"""How much each rounding harms the model's answers.

A harm is the task's noise over signal, in a float model in which one weight, table or activation
alone is rounded. The harms of different roundings add up (HIGGS, Malinovskii et al. 2025).
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantcli.evaluate.job import Job
from quantcli.model.outputs import Results
from quantcli.model.runner import Runner, observed
from quantcli.numerics.arrays import Array
from quantcli.quantize.allocate.knapsack import Column
from quantcli.quantize.allocate.probe import Probe
from quantcli.quantize.allocate.regions import Link, Region, assigned
from quantcli.quantize.part import Part
from quantcli.quantize.solve.solver import Solution
from quantcli.quantize.validation import Validation, noise_ratio
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import seeded
from quantcli.runtime.session import Session
from quantcli.system.progress import step
from quantcli.system.threads import mapped
from quantcli.targets.scheme import FLOAT, Scheme

# More probes rank the roundings better, and take longer. Where they are fewer than the roundings,
# neighbours are probed together. The limits keep the time linear in the model's size.
_FEWEST_PROBES, _MOST_PROBES, _MOST_RUNS = 16, 512, 2048
_MOST_WORKERS = 4
# That of a rounding which breaks the outputs. At 1, the noise is as strong as the signal.
_MOST_HARM = 10.0


@dataclass(frozen=True)
class Rounding:
    """Of an activation, or of a region's weights under a scheme."""

    subject: Region | Link
    scheme: Scheme | None = None


def rounding_behind(column: Column) -> tuple[Rounding, float] | None:
    """The rounding to measure for a column, and the share of its harm that the column has.

    What is wider than the config's scheme is not measured, since each further bit quarters noise.
    """
    subject, scheme = column.subject, column.scheme
    if subject is None or scheme == FLOAT:
        return None
    if isinstance(subject, Link):
        return Rounding(subject), 4.0 ** (subject.quantizer.format.bits - column.bits)
    assert scheme is not None
    if scheme.split or scheme.weight_bits < subject.scheme.weight_bits:
        return Rounding(subject, scheme), 1.0
    measured = subject.scheme
    if measured.activation_bits is not None and scheme.activation_bits is None:
        # Without integer activations, the weights need not bear their scales or a pair bound.
        measured = Scheme(measured.weight_bits, at_load=measured.weight_bits > 4)
    return Rounding(subject, measured), 4.0 ** (measured.weight_bits - column.bits)


class Harms:
    """Measures each rounding once, in runs that together take about so many `samples`."""

    def __init__(
        self,
        job: Job,
        parts: Mapping[str, Part],
        validation: Validation,
        samples: float,
        deadline: float,
    ) -> None:
        self._job, self._parts, self._validation = job, parts, validation
        self._samples, self._deadline = samples, deadline
        self.known: dict[Rounding, float] = {}

    def measure(self, wanted: Iterable[Rounding]) -> None:
        missing = [rounding for rounding in dict.fromkeys(wanted) if rounding not in self.known]
        if not missing:
            return
        tables = [x for x in missing if isinstance(x.subject, Region) and x.subject.table]
        others = [rounding for rounding in missing if rounding not in tables]
        batches, count, probes = self._share_out(len(missing))
        first, further = slice(count), slice(count, None)
        with step("Measuring what each rounding costs", min(len(missing), probes)) as advance:
            prober = _Prober(self._job, self._parts, self._validation, batches, others)
            for kind in _by_kind(others):
                share = max(round(probes * len(kind) / len(others)), 2)
                found = self._in_stretches(prober, kind, first, share, advance)
                if batches[further]:
                    found |= self._worse_half_again(prober, found, further, count / len(batches))
                self.known |= found
            want = prober.want
            del prober
            for rounding in tables:
                self.known[rounding] = self._of_table(rounding, batches[first], want[first])
                advance(1)

    def _share_out(self, roundings: int) -> tuple[list[Batch], int, int]:
        """The batches, how many of them every probe runs, and the number of probes.

        Those first batches take half of the samples, and the rest are for half of the roundings.
        """
        task, batches, sizes = self._validation.task, list[Batch](), list[float]()
        for batch in self._validation.batches:
            short = task.shortened(batch)
            size = batch.size * _values(short) / _values(batch)
            is_full = roundings * (sum(sizes) + size) > 1.5 * self._samples
            if batches and (is_full or roundings * len(batches) >= _MOST_RUNS):
                break
            batches.append(short)
            sizes.append(size)
        count = max(len(batches) // 3, 1)
        probes = min(max(int(self._samples / sum(sizes[:count])), _FEWEST_PROBES), _MOST_PROBES)
        return (batches if probes >= roundings else batches[:count]), count, probes

    def _worse_half_again(
        self, prober: "_Prober", first: Mapping[Rounding, float], batches: slice, share: float
    ) -> dict[Rounding, float]:
        """The choices fall among these, so they get more batches. `first` had `share` of all."""
        ranked = sorted(first, key=lambda x: -first[x] / _weights(x))
        worse = ranked[: -(-len(ranked) // 2)]

        def harm(rounding: Rounding) -> float:
            is_late = time.monotonic() > self._deadline
            return first[rounding] if is_late else prober.harm([rounding], batches)

        again = dict(zip(worse, mapped(harm, worse, prober.workers), strict=True))
        # Other samples are easier or harder as a whole, which must not part the two halves.
        scale = sum(first[x] for x in worse) / (sum(again.values()) or 1)
        return {x: share * first[x] + (1 - share) * scale * again[x] for x in worse}

    def _in_stretches(
        self,
        prober: "_Prober",
        roundings: Sequence[Rounding],
        batches: slice,
        probes: int,
        advance: Callable[[int], None],
    ) -> dict[Rounding, float]:
        """Probe stretches of the graph, and halve the worst until the probes are used up.

        A stretch's harm is shared among its roundings by their own noise. That noise also stands
        for the harm where there was no time to measure it.
        """
        own = {rounding: prober.own_noise(rounding) for rounding in roundings}

        def harm(stretch: tuple[Rounding, ...]) -> float:
            if time.monotonic() > self._deadline:
                return sum(own[rounding] for rounding in stretch)
            return prober.harm(stretch, batches)

        harms: dict[tuple[Rounding, ...], float] = {}
        pending = _divided(roundings, len(roundings) if len(roundings) <= probes else probes // 2)
        while pending:
            for stretch, found in zip(pending, mapped(harm, pending, prober.workers), strict=True):
                harms[stretch] = found
                advance(1)
            probes, pending = probes - len(pending), []
            if probes >= 2 and (wide := [stretch for stretch in harms if len(stretch) > 1]):
                worst = max(wide, key=harms.__getitem__)
                del harms[worst]
                pending = _divided(worst, 2)
        return {
            rounding: found * own[rounding] / sum(own[each] for each in stretch)
            for stretch, found in harms.items()
            for rounding in stretch
        }

    def _of_table(self, rounding: Rounding, batches: list[Batch], want: list[Results]) -> float:
        """A table is read in too many ways to be switched, so its graph is built with the codes."""
        region = rounding.subject
        assert isinstance(region, Region) and rounding.scheme is not None
        part = self._parts[region.part]
        settings = assigned(part.engine.settings, region.part, {region: rounding.scheme})
        graph = part.engine.with_table(region.names[0], settings, part.methods.quick)
        runner = Runner.load(self._job.model, self._job.runtime, {region.part: graph}, packed=False)
        return _harm(self._validation, runner, batches, want)


class _Prober:
    """The model with a `Probe` for each graph that has some of the `roundings`."""

    def __init__(
        self,
        job: Job,
        parts: Mapping[str, Part],
        validation: Validation,
        batches: Sequence[Batch],
        roundings: Collection[Rounding],
    ) -> None:
        self._parts, self._validation, self._batches = parts, validation, batches
        self._model, self._roundings = job.model, roundings
        self._solutions: dict[tuple[str, Scheme | None], Solution] = {}
        self._probes = {name: self._probe(name) for name in parts}
        # Short runs side by side use the cores better than one run on all of them.
        self.workers = min(job.runtime.cores, _MOST_WORKERS)
        runtime = replace(job.runtime, threads=job.runtime.cores // self.workers)
        sessions = {k: Session(seeded(x.model), runtime) for k, x in self._probes.items()}
        self._runner = Runner(job.model.driver, sessions)
        self.want = [self._runner.run(batch) for batch in batches]

    def _probe(self, name: str) -> Probe:
        own = [rounding for rounding in self._roundings if rounding.subject.part == name]
        subjects = dict.fromkeys(rounding.subject for rounding in own)
        layers = [x for region in subjects if isinstance(region, Region) for x in region.layers]
        quantizers = [link.quantizer for link in subjects if isinstance(link, Link)]
        for scheme in dict.fromkeys([None, *map(_other_scheme, own)]):
            regions = [x.subject for x in own if scheme and _other_scheme(x) == scheme]
            assignment = {x: scheme for x in regions if isinstance(x, Region) and scheme}
            engine, methods = self._parts[name].engine, self._parts[name].methods.quick
            plan = engine.plan(assigned(engine.settings, name, assignment), methods)
            self._solutions[name, scheme] = engine.solve(plan, methods)
        return Probe(
            observed(self._model, engine.float_model),
            layers,
            quantizers,
            self._solutions[name, None],
        )

    def own_noise(self, rounding: Rounding) -> float:
        """Over the signal of the weight or activation itself."""
        subject = rounding.subject
        solution = self._solutions[subject.part, _other_scheme(rounding)]
        if isinstance(subject, Region):
            return sum(10 ** (-solution.layers[x.layer.label].sqnr_db / 10) for x in subject.layers)
        solved = solution.quantizers[subject.quantizer]
        signal, noise, _ = solved.histogram.errors(solved.qparams)
        return noise / signal if signal and noise else np.finfo(float).eps.item()

    def harm(self, roundings: Iterable[Rounding], batches: slice) -> float:
        feeds: dict[str, dict[str, Array]] = {name: {} for name in self._parts}
        for rounding in roundings:
            subject, probe = rounding.subject, self._probes[rounding.subject.part]
            if isinstance(subject, Link):
                feeds[subject.part] |= probe.rounding_activation(subject.quantizer)
                continue
            solution = self._solutions[subject.part, _other_scheme(rounding)]
            for planned in subject.layers:
                feeds[subject.part] |= probe.rounding_weight(planned.layer.label, solution)
        sessions = {k: x.also_fed(feeds[k]) for k, x in self._runner.sessions.items()}
        runner = Runner(self._runner.driver, sessions)
        return _harm(self._validation, runner, self._batches[batches], self.want[batches])


def _harm(
    validation: Validation, runner: Runner, batches: Sequence[Batch], want: Sequence[Results]
) -> float:
    powers = np.sum([validation.loss(*each) for each in runner.beside(want, batches)], 0)
    return min(noise_ratio(powers), _MOST_HARM)


def _other_scheme(rounding: Rounding) -> Scheme | None:
    """Its scheme, if that is not the config's."""
    subject = rounding.subject
    is_other = isinstance(subject, Region) and rounding.scheme != subject.scheme
    return rounding.scheme if is_other else None


def _by_kind(roundings: Sequence[Rounding]) -> list[list[Rounding]]:
    """Activations, and the weights under each scheme. Only one kind is probed at a time."""
    kinds: dict[object, list[Rounding]] = {}
    for rounding in roundings:
        kinds.setdefault((type(rounding.subject), _other_scheme(rounding)), []).append(rounding)
    return list(kinds.values())


def _divided(roundings: Sequence[Rounding], count: int) -> list[tuple[Rounding, ...]]:
    parts = np.array_split(np.arange(len(roundings)), count)
    return [tuple(roundings[index] for index in part) for part in parts]


def _weights(rounding: Rounding) -> int:
    return rounding.subject.layer_weights if isinstance(rounding.subject, Region) else 1


def _values(batch: Batch) -> int:
    return max(sum(x.size for x in batch.feeds.values()), 1)
