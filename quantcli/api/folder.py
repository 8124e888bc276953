"""An exporter's folder as the model, and a folder that loads in the same way as the result."""

import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from quantcli.api.report import Result
from quantcli.graph.load import read
from quantcli.system import files
from quantcli.system.errors import InputError, ModelError
from quantcli.system.scratch import working_folder

# Other frameworks' copies of the float weights, which would undo the saving.
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf", ".ot")
_OWN_FILES = re.compile(r".*\.([0-9a-f]{16}\.data|tuned\.yaml)")


def graph_in(model: Path) -> Path:
    """`model`, or if that is a folder, its one graph."""
    if not model.is_dir():
        return model
    found = [
        path
        for folder in (model, model / "onnx")
        for path in sorted(folder.glob("*.[oO][nN][nN][xX]"))
        if not path.name.startswith(".")
    ]
    if not found:
        raise ModelError(f"{model} is a folder with no .onnx file. Give the model's own path.")
    if len(found) > 1:
        names = ", ".join(path.relative_to(model).as_posix() for path in found)
        raise ModelError(f"{model} holds several graphs: {names}. Name the one that you mean.")
    return found[0]


def into_folder(
    model: Path, output: Path, inputs: Iterable[object], write: Callable[[Path, Path], Result]
) -> Result:
    """Call `write` with a graph and its destination. For a folder, the other files go along."""
    graph = graph_in(model)
    if graph == model or output.suffix.lower() == ".onnx":
        return write(graph, output)
    own = graph.relative_to(model)
    others = _other_files(model, graph)
    named = [Path(given) for given in inputs if isinstance(given, str | Path)]
    _check(output, [model, *named], {own, *others})
    place = output.resolve()
    with files.writing(output), working_folder(files.nearest_existing(place.parent)) as scratch:
        staged = scratch / "new"
        result = write(graph, staged / own)
        if result.output is not None:
            for name in others:
                shutil.copyfile(model / name, staged / name)
            _check(output, [], {own, *others})
            _replace(place, staged, scratch / "old")
    return _at(result, output / own)


def _other_files(model: Path, graph: Path) -> list[Path]:
    weights = (graph, *read(graph).data_files)
    return [
        path.relative_to(model)
        for folder in dict.fromkeys((model, graph.parent))
        for path in sorted(folder.iterdir())
        if path.is_file()
        and not path.name.startswith(".")
        and path.suffix.lower() not in _WEIGHTS
        and not _OWN_FILES.fullmatch(path.name)
        and not any(files.same_file(path, each) for each in weights)
    ]


def _check(output: Path, inputs: list[Path], names: set[Path]) -> None:
    """Only an empty folder is replaced, or one that holds an earlier result and nothing else."""
    place = output.resolve()
    if inputs and inputs[0].resolve() in place.parents:
        raise InputError(f"{output} lies inside the model's folder. Choose another place.")
    if any(place in (path.resolve(), *path.resolve().parents) for path in inputs):
        raise InputError(f"{output} is an input, or holds one. Choose another name for the output.")
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file. Name a folder, or a file that ends in .onnx.")
    for path in sorted(output.rglob("*")):
        name = path.relative_to(output)
        is_ours = name in names or any(name == each.parent for each in names)
        if not is_ours and not _OWN_FILES.fullmatch(path.name):
            raise InputError(
                f"{output} holds {name}, which is no part of this result. "
                "Name a new or an empty folder."
            )


def _replace(place: Path, new: Path, old: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if place.exists():
        place.rename(old)
    try:
        new.rename(place)
    except BaseException:
        if old.exists() and not place.exists():
            old.rename(place)
        raise


def _at(result: Result, path: Path) -> Result:
    """The result with the paths that its files have now."""
    report = result.report
    assert report.candidate is not None
    candidate = report.candidate.model_copy(update={"path": str(path)})
    if report.calibration and report.calibration.tune and report.calibration.tune.config_file:
        report = report.with_tuned_config(path.with_suffix(".tuned.yaml"))
    return Result(report.model_copy(update={"candidate": candidate}))
