"""A folder as the model, and as the result a folder that loads in the same way."""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from quantcli.api.inputs import files_read, named_inputs
from quantcli.api.loader_files import data_name, declare_external_data, loader_files, module_folders
from quantcli.api.report import FolderRecord, LeftOut, Result
from quantcli.api.tuned import tuned_config_of
from quantcli.config.schema import Config
from quantcli.data.companions import CONFIG
from quantcli.evaluate.job import Output
from quantcli.graph.load import read
from quantcli.model.layout import Layout, all_graphs
from quantcli.program.manifest import RECORDING, RESULT, is_recording, read_manifest, write_manifest
from quantcli.system import files
from quantcli.system.errors import InputError
from quantcli.system.owned_folder import RECORD, OwnedFolder

# Where each graph goes, by its part in the model.
Outputs = Mapping[str, Output]


def into_folder(
    model: Path,
    layout: Layout,
    output: Path,
    given: Iterable[object],
    config: Config,
    write: Callable[[Outputs], Result],
) -> Result:
    """Call `write` with each graph's destination. For a folder, its loaders' files go along.

    `given` are the caller's data and config arguments.
    """
    output = files.settled(output)
    is_file = output.suffix.lower() == ".onnx"
    if not model.is_dir() or (is_file and len(layout) == 1 and not is_recording(model)):
        return write(dict.fromkeys(layout, Output(output, output)))
    if is_file:
        raise InputError(f"{model} holds several graphs, so -o has to name a folder.")
    named = named_inputs(given, config)
    _check_place(output, model, named)
    contents = _ForProgram(model, layout) if is_recording(model) else _ForLoaders(model, layout)
    graphs = {part: graph.relative_to(model) for part, graph in layout.items()}
    folder = OwnedFolder(output, [*contents.weights, *files_read([model, *named])])

    names = [*graphs.values(), *contents.names(output)]
    if config.tune.enabled:
        names += map(tuned_config_of, graphs.values())
    folder.check(name.as_posix() for name in names)
    with folder.staging() as staged:
        result = write(
            {k: Output(staged / x, output / x, contents.data_names[k]) for k, x in graphs.items()}
        )
        if not result.report.written:
            return result
        with files.writing(output):
            record = contents.complete(staged)
        folder.commit(staged)
    return Result(result.report.model_copy(update={"folder": record}))


class _ForLoaders:
    """The files that go with the graphs of an exporter's folder."""

    def __init__(self, model: Path, layout: Layout) -> None:
        self._model, self._layout = model, layout
        self.data_names = {part: data_name(model, graph) for part, graph in layout.items()}
        self.weights = [x for graph in layout.values() for x in (graph, *read(graph).data_files)]
        self._copied = [path.relative_to(model) for path in loader_files(model, layout.values())]

    def names(self, output: Path) -> list[Path]:
        """Those that need a free place."""
        return [x for x in self._copied if not files.is_copy(output / x, self._model / x)]

    def complete(self, staged: Path) -> FolderRecord | None:
        model = self._model
        for name in self._copied:
            _copy(model / name, staged / name)
        # A module without settings, such as Normalize, is an empty folder.
        empty = [x for x in module_folders(model) if x.is_dir() and not any(x.iterdir())]
        for place in empty:
            (staged / place.relative_to(model)).mkdir(parents=True, exist_ok=True)
        has_data = {
            graph.name: (staged / graph.relative_to(model))
            .with_name(self.data_names[part])
            .exists()
            for part, graph in self._layout.items()
        }
        declare_external_data(staged / CONFIG, has_data)
        taken = [*empty, *(model / name for name in self._copied)]
        return FolderRecord(
            copied=tuple(name.as_posix() for name in self._copied),
            left_out=tuple(_left_out(model, model, taken, self.weights)),
        )


class _ForProgram:
    """Every model of a recording, and the list by which `replay` knows them. None of the calls."""

    def __init__(self, model: Path, layout: Layout) -> None:
        self._model, self._entries = model, read_manifest(model / RECORDING)
        self.weights = [model / name for entry in self._entries for name in entry.files]
        self.data_names: dict[str, str | None] = {}
        for part, graph in layout.items():
            name = data_name(model, graph)
            # A model that is only copied may share the file, and still needs it.
            is_shared = self.weights.count(graph.with_name(name)) > 1
            self.data_names[part] = None if is_shared else name

    def names(self, output: Path) -> list[Path]:
        return [Path(RESULT), *(Path(entry.name) for entry in self._entries)]

    def complete(self, staged: Path) -> FolderRecord | None:
        for entry in self._entries:
            for name in () if (staged / entry.name).exists() else entry.files:
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._model / name, staged / name)
        write_manifest(staged / RESULT, self._entries)
        return None


def _check_place(output: Path, model: Path, named: Iterable[Path]) -> None:
    if any(files.same_file(output, path) for path in (model, *named)):
        raise InputError(f"{output} is an input. Choose another name for the output.")
    if is_recording(output):
        raise InputError(f"{output} is a recording. Choose another folder for the output.")
    if files.real(output).is_relative_to(files.real(model)):
        raise InputError(f"{output} lies inside the model's folder. Choose another place.")


def _copy(source: Path, destination: Path) -> None:
    """Nobody may read the copy who may not read the original."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
    destination.chmod(destination.stat().st_mode & (source.stat().st_mode | 0o600))


def _left_out(
    model: Path, folder: Path, copied: Collection[Path], weights: Collection[Path]
) -> Iterator[LeftOut]:
    """A sub-folder of which nothing was taken is one entry."""
    for path in sorted(folder.iterdir()):
        name = path.relative_to(model).as_posix()
        if path in copied or name == RECORD or any(files.same_file(path, x) for x in weights):
            continue
        if any(path in each.parents for each in (*copied, *weights)):
            yield from _left_out(model, path, copied, weights)
        elif path in all_graphs(model):
            yield LeftOut(name=name, reason="it is a graph that was not taken")
        else:
            yield LeftOut(name=name + "/" * path.is_dir(), reason="no known loader needs it")
