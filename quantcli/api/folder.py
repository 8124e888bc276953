"""An exporter's folder as the model, and a folder that loads in the same way as the result."""

import re
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from quantcli.api.layout import WHOLE, Layout, all_graphs
from quantcli.api.report import Result
from quantcli.graph.load import read
from quantcli.system import files
from quantcli.system.errors import InputError
from quantcli.system.scratch import working_folder

# Other frameworks' copies of the float weights, which would undo the saving.
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf", ".ot")
_OWN_FILES = re.compile(r".*\.([0-9a-f]{16}\.data|tuned\.yaml)")


def into_folder(
    model: Path,
    layout: Layout,
    output: Path,
    inputs: Iterable[object],
    write: Callable[[Layout], Result],
) -> Result:
    """Call `write` with each graph's destination. For a folder, the other files go along."""
    if not model.is_dir() or (output.suffix.lower() == ".onnx" and len(layout) == 1):
        return write(dict.fromkeys(layout, output))
    if output.suffix.lower() == ".onnx":
        raise InputError(f"{model} holds several graphs, so -o has to name a folder.")
    own = {part: graph.relative_to(model) for part, graph in layout.items()}
    others = _other_files(model, layout.values())
    named = [Path(given) for given in inputs if isinstance(given, str | Path)]
    _check(output, [model, *named], {*own.values(), *others})
    place = output.resolve()
    with files.writing(output), working_folder(files.nearest_existing(place.parent)) as scratch:
        staged = scratch / "new"
        result = write({part: staged / name for part, name in own.items()})
        if result.output is not None:
            for name in others:
                (staged / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(model / name, staged / name)
            move_folder(staged, output)
    return _at(result, output / own[WHOLE] if WHOLE in own else output)


def _other_files(model: Path, graphs: Collection[Path]) -> list[Path]:
    """All but weights: those of the graphs, of their variants and of other frameworks."""
    weights = [file for graph in graphs for file in read(graph).data_files]
    variants = tuple(graph.name for graph in all_graphs(model))
    return [
        path.relative_to(model)
        for folder in dict.fromkeys((model, *(graph.parent for graph in graphs)))
        for path in sorted(folder.iterdir())
        if path.is_file()
        and not path.name.startswith((".", *variants))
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


def move_folder(new: Path, output: Path) -> None:
    """`new` has to lie in a working folder, into which an earlier result is moved."""
    _check(output, [], {path.relative_to(new) for path in new.rglob("*")})
    place, old = output.resolve(), new.with_name("old")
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
    if report.tuned_config:
        report = report.with_tuned_config(path.with_suffix(".tuned.yaml"))
    return Result(report.model_copy(update={"candidate": candidate}))
