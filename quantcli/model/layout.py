"""Which graphs of an exporter's folder make up the model, and the part that each plays."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from quantcli.program.manifest import RECORDING, Entry, is_recording, read_manifest
from quantcli.runtime.decoding import CACHED_DECODER, DECODER, ENCODER
from quantcli.system.errors import ConfigError, ModelError, did_you_mean

# The only graph of a model that is no merged decoder.
WHOLE = "whole"
# The first that fits a file's name decides.
_PARTS = {CACHED_DECODER: r"decoder.*with_past", DECODER: r"decoder", ENCODER: r"encoder"}

# What publishers add to the name of a quantized, halved or optimized form of a graph: those of
# transformers.js, of sentence-transformers and optimum, and of sherpa-onnx.
_VARIANT = re.compile(
    r"[._-](b?fp16|u?int[48]|quant(ized)?|q[1248](f16)?|bnb4|O[1-4]|optimized|qu?int8(_\w+)?)$"
)

Layout = dict[str, Path]


def all_graphs(folder: Path) -> list[Path]:
    files = (x for place in (folder, folder / "onnx") if place.is_dir() for x in place.iterdir())
    return [folder / name for name in _graphs_among(x.relative_to(folder) for x in files)]


def _graphs_among(names: Iterable[Path]) -> list[Path]:
    return sorted(
        (x for x in names if x.suffix.lower() == ".onnx" and not x.name.startswith(".")),
        key=lambda name: (len(name.parts), name),
    )


def plain_name(graph: Path) -> Path:
    """That of the float graph which this one is named as a variant of, or else its own."""
    return graph.with_stem(_VARIANT.sub("", graph.stem) or graph.stem)


def layout_of(model: Path, wanted: Sequence[str] = (), prefers_merged: bool = False) -> Layout:
    """`wanted` names the graphs to take, if the folder has more."""
    if not model.is_dir():
        if wanted and model.exists():
            raise ConfigError(
                f"--graph picks files from a folder, but {model} is a file. Remove it."
            )
        return {WHOLE: model}
    if is_recording(model):
        return _recorded(model, wanted)
    names = [path.relative_to(model) for path in all_graphs(model)]
    chosen = chosen_graphs(str(model), names, wanted, prefers_merged)
    return {part: model / name for part, name in chosen.items()}


def chosen_graphs(
    model: str, names: Iterable[Path], wanted: Sequence[str], prefers_merged: bool
) -> Layout:
    """Of the files with these `names` in a folder, which need not be on this machine."""
    found = _graphs_among(name for name in names if name.parent in (Path(), Path("onnx")))
    if not found:
        raise ModelError(f"{model} is a folder with no .onnx file. Give the model's own path.")
    if wanted:
        found = list(dict.fromkeys(_named(model, found, name) for name in wanted))
    else:
        found = [x for x in found if plain_name(x) == x or plain_name(x) not in found]
        if prefers_merged and any(map(_is_merged, found)):
            found = [x for x in found if _is_merged(x) or _part_of(x) in (ENCODER, WHOLE)]
    parts = {_part_of(path): path for path in found}
    if len(found) == 1 and not (DECODER in parts and _is_merged(found[0])):
        return {WHOLE: found[0]}
    is_twice = CACHED_DECODER in parts and any(map(_is_merged, found))
    if len(parts) < len(found) or WHOLE in parts or DECODER not in parts or is_twice:
        listed = ", ".join(path.as_posix() for path in found)
        raise ModelError(
            f"{model} holds several graphs: {listed}. Name those that you mean with --graph: one "
            "graph, or an encoder with a merged decoder, or with a decoder and its with_past form."
        )
    return {part: parts[part] for part in (ENCODER, DECODER, CACHED_DECODER) if part in parts}


def _is_merged(graph: Path) -> bool:
    return "merged" in graph.name.lower()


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
    names = [path.relative_to(folder) for path in layout.values()]
    named = [folder / _named(str(folder), names, name) for name in wanted]
    return {part: path for part, path in layout.items() if path in named or not wanted}


def _part_of(path: Path) -> str:
    return next((k for k, words in _PARTS.items() if re.search(words, path.name.lower())), WHOLE)


def _named(model: str, found: list[Path], name: str) -> Path:
    for path in found:
        if name in (path.as_posix(), str(Path(model, path))):
            return path
    for path in found:
        if name in (path.name, path.stem):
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
