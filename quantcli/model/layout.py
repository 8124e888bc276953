"""Which graphs of an exporter's folder make up the model, and the part that each plays."""

import re
from collections.abc import Sequence
from pathlib import Path

from quantcli.program.manifest import RECORDING, Entry, is_recording, read_manifest
from quantcli.runtime.decoding import CACHED_DECODER, DECODER, ENCODER
from quantcli.system.errors import ConfigError, ModelError, did_you_mean

# The only graph of a model that is no merged decoder.
WHOLE = "whole"
# The first that fits a file's name decides.
_PARTS = {CACHED_DECODER: r"decoder.*with_past", DECODER: r"decoder", ENCODER: r"encoder"}

Layout = dict[str, Path]


def all_graphs(folder: Path) -> list[Path]:
    return [
        path
        for place in (folder, folder / "onnx")
        for path in sorted(place.glob("*.[oO][nN][nN][xX]"))
        if not path.name.startswith(".")
    ]


def layout_of(model: Path, wanted: Sequence[str] = ()) -> Layout:
    """`wanted` names the graphs to take, if the folder has more."""
    if not model.is_dir():
        if wanted and model.exists():
            raise ConfigError(
                f"--graph picks files from a folder, but {model} is a file. Remove it."
            )
        return {WHOLE: model}
    if is_recording(model):
        return _recorded(model, wanted)
    if not (found := all_graphs(model)):
        raise ModelError(f"{model} is a folder with no .onnx file. Give the model's own path.")
    found = list(dict.fromkeys(_named(model, found, name) for name in wanted)) or found
    if len(found) == 1 and "merged" not in found[0].name.lower():
        return {WHOLE: found[0]}
    parts = {_part_of(path): path for path in found}
    if len(found) == 1 and DECODER not in parts:
        return {WHOLE: found[0]}
    is_twice = CACHED_DECODER in parts and any("merged" in path.name for path in found)
    if len(parts) < len(found) or WHOLE in parts or DECODER not in parts or is_twice:
        names = ", ".join(path.relative_to(model).as_posix() for path in found)
        raise ModelError(
            f"{model} holds several graphs: {names}. Name those that you mean with --graph: one "
            "graph, or an encoder with a merged decoder, or with a decoder and its with_past form."
        )
    return {part: parts[part] for part in (ENCODER, DECODER, CACHED_DECODER) if part in parts}


def recorded_part(entry: Entry) -> str:
    """No name of a file can be mistaken for one of the other parts."""
    return f"./{entry.name}"


def _recorded(folder: Path, wanted: Sequence[str]) -> Layout:
    """The models that the recording has calls of."""
    entries = read_manifest(folder / RECORDING)
    for name in (name for entry in entries for name in entry.files):
        if not (folder / name).is_file():
            raise ModelError(f"{folder / name} is missing. Record the program again.")
    layout = {recorded_part(entry): folder / entry.name for entry in entries if entry.kept}
    if not layout:
        raise ModelError(f"{folder} holds no calls. Record the program again.")
    named = [_named(folder, list(layout.values()), name) for name in wanted]
    return {part: path for part, path in layout.items() if path in named or not wanted}


def _part_of(path: Path) -> str:
    return next((k for k, words in _PARTS.items() if re.search(words, path.name.lower())), WHOLE)


def _named(model: Path, found: list[Path], name: str) -> Path:
    for path in found:
        if name in (path.name, path.stem, path.relative_to(model).as_posix(), str(path)):
            return path
    names = [path.name for path in found]
    hint = did_you_mean(name, names) or f" It has {', '.join(names)}."
    raise ConfigError(f"{model} has no graph {name!r}.{hint}")


def graph_in(model: Path, wanted: Sequence[str] = ()) -> Path:
    """For a command that takes one graph."""
    if is_recording(model):
        raise ModelError(f"{model} is a recording, which is for calibrate. Name one of its files.")
    if len(layout := layout_of(model, wanted)) > 1:
        names = ", ".join(path.name for path in layout.values())
        raise ModelError(f"{model} holds several graphs: {names}. This command takes one; name it.")
    return next(iter(layout.values()))
