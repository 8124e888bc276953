"""From a jobs file to its jobs. Every config is checked here, before any job starts."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from quantcli.batch.job import Job, Step
from quantcli.batch.jobs_file import Defaults, JobEntry, JobsFile, checked_name
from quantcli.config.base import Section, merged
from quantcli.config.effect import KEYS_BY_COMMAND
from quantcli.config.loader import config_in, section_in
from quantcli.config.resolve import layered, resolve
from quantcli.config.schema import Config
from quantcli.config.yaml_file import Document, Keys, Origin, read_yaml
from quantcli.program.manifest import is_recording
from quantcli.system.errors import ConfigError
from quantcli.system.hub_names import hub_name

S = TypeVar("S", bound=Section)

MAX_JOBS = 10_000
_EVERY_STEP = KEYS_BY_COMMAND["compare"] - {"gates"}
# The last of several steps sees only its own input, against which these gates mean nothing.
_WHOLE_JOB_GATES = {"max_size_ratio", "max_latency_ratio", "baseline", "tolerance"}


@dataclass(frozen=True)
class _Cell:
    """A job's entry, and for one of the matrix the name of its config."""

    keys: Keys
    entry: JobEntry
    variant: str | None = None


def read_jobs(path: Path) -> list[Job]:
    """The matrix's jobs, then the listed ones."""
    reader = _Reader(read_yaml(path))
    jobs: dict[str, Job] = {}
    for cell in reader.cells():
        job = reader.job(cell)
        if jobs.setdefault(job.name.casefold(), job) is not job:
            raise reader.error(cell.keys, f"another job is also called {job.name!r}. Set `name`.")
        if len(jobs) > MAX_JOBS:
            raise reader.error(cell.keys, f"more than {MAX_JOBS:,} jobs. Split the file.")
    if not jobs:
        raise ConfigError(f"{path} has no jobs. List some under `jobs`, or give a `matrix`.")
    reader.check_defaults_are_used(list(jobs.values()))
    return list(jobs.values())


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._file = section_in(document, JobsFile)
        self._configs: dict[Keys, Config] = {}
        self.error = Origin.of(document).error

    def cells(self) -> Iterator[_Cell]:
        if matrix := self._file.matrix:
            for index, entry in enumerate(matrix.models):
                keys = ("matrix", "models", index)
                yield from (_Cell(keys, entry, variant) for variant in matrix.configs)
        yield from (_Cell(("jobs", index), entry) for index, entry in enumerate(self._file.jobs))

    def job(self, cell: _Cell) -> Job:
        given = merged(self._file.defaults, cell.entry)
        if (model := given.model) is None:
            raise self.error(cell.keys, "a job needs a `model`. Add one.")
        owner = cell.keys if cell.entry.steps else ("defaults",)
        steps = [
            Step(step.command, self._config((*owner, "steps", index, "config")))
            for index, step in enumerate(given.steps or ())
        ] or [Step("calibrate", Config())]
        has_calls = is_recording(model)
        if has_calls:
            if (
                cell.entry.data
                or cell.entry.eval_data
                or [x.command for x in steps] != ["calibrate"]
            ):
                message = "a recording holds its own data, and takes calibrate as its only step."
                raise self.error(cell.keys, f"{message} Remove the rest.")
            given = given.model_copy(update={"data": None, "eval_data": None})
        has_data = bool(given.data or given.eval_data)
        usable = KEYS_BY_COMMAND[steps[-1].command] - ({"data"} if has_calls else _void_keys(given))
        shared = _only(self._config(("defaults", "config")), usable)
        layers = [shared, self._config((*cell.keys, "config"))]
        if cell.variant is not None:
            layers.append(self._config(("matrix", "configs", cell.variant)))
        planned = _resolved(steps, reduce(layered, layers), has_data)
        if given.data is None and not has_calls and any(map(_surely_needs_data, planned)):
            message = "calibrate needs `data`, unless activations are float or dynamic. Add it."
            raise self.error(cell.keys, message)
        return Job(
            self._name(cell, model),
            model,
            given.data,
            given.eval_data,
            planned,
            given.timeout,
            given.keep_failed,
        )

    def check_defaults_are_used(self, jobs: Sequence[Job]) -> None:
        config = self._config(("defaults", "config"))
        writing = ([s.command for s in job.steps if s.command != "compare"] for job in jobs)
        used = {key for commands in writing for key in KEYS_BY_COMMAND[commands[-1]]}
        for key in sorted(config.model_fields_set - used):
            message = "has no effect on the last step of any job. Move it to a step, or remove it."
            raise config._origin.error((key,), message)

    def _name(self, cell: _Cell, model: Path) -> str:
        name = cell.entry.name or (
            model.absolute().parent.name if model.stem == "model" else model.stem
        )
        if hub_name(model) and not cell.entry.name:
            name = model.name.partition("@")[0]
        try:
            return checked_name(name if cell.variant is None else f"{name}-{cell.variant}")
        except ValueError as error:
            raise self.error(cell.keys, f"the job's name {error}") from None

    def _config(self, keys: Keys) -> Config:
        if keys not in self._configs:
            written, value = _look_up(self._document.data, keys)
            if value is None:
                self._configs[keys] = Config()
            elif isinstance(value, str):
                file = self._document.path.parent / value
                if not file.is_file():
                    raise self.error(keys, f"there is no file {file}. Check the path.")
                self._configs[keys] = config_in(read_yaml(file))
            else:
                self._configs[keys] = config_in(self._document, written)
        return self._configs[keys]


def _void_keys(job: Defaults) -> set[str]:
    """Keys about data that this job has no use for, though others with its defaults may."""
    void = {"holdout"} if job.eval_data else set()
    if job.data is None:
        void |= {"holdout", "cache"} | (
            set() if job.eval_data else {"data", "max_samples", "show_samples"}
        )
    return void


def _surely_needs_data(step: Step) -> bool:
    """Where the answer depends on the model's layers, it is left to the job."""
    config = step.config
    selective = config.quantize_op_types or config.operators or config.overrides or config.exclude
    static = config.bits.activations != "float" and config.activation_scales == "static"
    return step.command == "calibrate" and static and not selective


def _look_up(data: Any, keys: Keys) -> tuple[Keys, Any]:
    """`keys` as the file has them, in any letter case and with lone items for lists; the value."""
    written: Keys = ()
    for key in keys:
        if isinstance(key, str):
            names = list(data) if isinstance(data, Mapping) else []
            matches = [key] if key in names else [name for name in names if name.lower() == key]
            if not matches:
                return written, None
            written, data = (*written, matches[0]), data[matches[0]]
        elif isinstance(data, list):
            written, data = (*written, key), data[key]
    return written, data


def _resolved(steps: Sequence[Step], config: Config, has_data: bool) -> tuple[Step, ...]:
    """The job's config is its last step's. Several steps end with a check against the original."""
    common = _only(config, _EVERY_STEP)
    planned = [Step(step.command, layered(common, step.config)) for step in steps[:-1]]
    last = layered(config, steps[-1].config)
    if len(steps) > 1 and has_data:
        own_gates = _only(last.gates, last.gates.model_fields_set - _WHOLE_JOB_GATES)
        planned.append(Step(steps[-1].command, last.model_copy(update={"gates": own_gates})))
        planned.append(Step("compare", _only(last, KEYS_BY_COMMAND["compare"])))
    else:
        planned.append(Step(steps[-1].command, last))
    return tuple(Step(step.command, resolve(step.config, step.command)) for step in planned)


def _only(section: S, keys: Set[str]) -> S:
    """`section` as if it set no other keys."""
    kept = {key: getattr(section, key) for key in section.model_fields_set & keys}
    result = type(section)().model_copy(update=kept)
    if isinstance(section, Config) and isinstance(result, Config):
        result._origin = section._origin
    return result
