"""A folder as the model, and as the result a folder that loads in the same way."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from quantcli.api.contents.contents import Contents
from quantcli.api.contents.loaders import ForLoaders
from quantcli.api.contents.program import ForProgram
from quantcli.api.contents.web import ForWeb
from quantcli.api.inputs import files_read, named_inputs
from quantcli.api.report import Result
from quantcli.api.tuned import tuned_config_of
from quantcli.config.schema import Config
from quantcli.config.target import target_of
from quantcli.evaluate.job import Output
from quantcli.model.layout import Layout
from quantcli.program.manifest import is_recording
from quantcli.system import files
from quantcli.system.errors import InputError
from quantcli.system.owned_folder import OwnedFolder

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
    contents = _contents(model, layout, output, config)
    folder = OwnedFolder(output, [*contents.weights, *files_read([model, *named])])

    names = [*contents.graphs.values(), *contents.names()]
    if config.tune.enabled:
        names += map(tuned_config_of, contents.graphs.values())
    folder.check(name.as_posix() for name in names)
    with folder.staging() as staged:
        outputs = {
            part: Output(staged / name, output / name, contents.data_names[part], output)
            for part, name in contents.graphs.items()
        }
        result = write(outputs)
        if not result.report.written:
            return result
        with files.writing(output):
            report = contents.complete(staged, result.report)
        folder.commit(staged, contents.keeps)
    return Result(report)


def _contents(model: Path, layout: Layout, output: Path, config: Config) -> Contents:
    if is_recording(model):
        return ForProgram(model, layout, output)
    if client := target_of(config).client:
        return ForWeb(model, layout, output, client)
    return ForLoaders(model, layout, output)


def _check_place(output: Path, model: Path, named: Iterable[Path]) -> None:
    if any(files.same_file(output, path) for path in (model, *named)):
        raise InputError(f"{output} is an input. Choose another name for the output.")
    if is_recording(output):
        raise InputError(f"{output} is a recording. Choose another folder for the output.")
    if files.real(output).is_relative_to(files.real(model)):
        raise InputError(f"{output} lies inside the model's folder. Choose another place.")
