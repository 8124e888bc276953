"""An exporter's folder as the model, and a folder that loads in the same way as the result."""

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
    if not model.is_dir() or (output.suffix.lower() == ".onnx" and len(layout) == 1):
        return write(dict.fromkeys(layout, Output(output, output)))
    if output.suffix.lower() == ".onnx":
        raise InputError(f"{model} holds several graphs, so -o has to name a folder.")
    named = named_inputs(given, config)
    _check_place(output, model, named)
    graphs = {part: graph.relative_to(model) for part, graph in layout.items()}
    data_names = {part: data_name(model, graph) for part, graph in layout.items()}
    copied = [path.relative_to(model) for path in loader_files(model, layout.values())]
    # A module without settings, such as Normalize, is an empty folder.
    empty = [x for x in module_folders(model) if x.is_dir() and not any(x.iterdir())]
    weights = [x for graph in layout.values() for x in (graph, *read(graph).data_files)]
    folder = OwnedFolder(output, [*weights, *files_read([model, *named])])

    names = [*graphs.values(), *(x for x in copied if not files.is_copy(output / x, model / x))]
    if config.tune.enabled:
        names += map(tuned_config_of, graphs.values())
    folder.check(name.as_posix() for name in names)
    with folder.staging() as staged:
        result = write(
            {part: Output(staged / x, output / x, data_names[part]) for part, x in graphs.items()}
        )
        if not result.report.written:
            return result
        with files.writing(output):
            for name in copied:
                _copy(model / name, staged / name)
            for place in empty:
                (staged / place.relative_to(model)).mkdir(parents=True, exist_ok=True)
        declare_external_data(
            staged / CONFIG,
            {x.name: (staged / x.parent / data_names[k]).exists() for k, x in graphs.items()},
        )
        folder.commit(staged)
    record = FolderRecord(
        copied=tuple(name.as_posix() for name in copied),
        left_out=tuple(_left_out(model, model, [*empty, *(model / x for x in copied)], weights)),
    )
    return Result(result.report.model_copy(update={"folder": record}))


def _check_place(output: Path, model: Path, named: Iterable[Path]) -> None:
    if any(files.same_file(output, path) for path in (model, *named)):
        raise InputError(f"{output} is an input. Choose another name for the output.")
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
