"""The formats of data files, and which of them a path holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantcli.data.arrays import read_arrays
from quantcli.data.audio import read_sounds
from quantcli.data.companions import NAMES
from quantcli.data.images import read_images
from quantcli.data.labels import LABELS_FILE
from quantcli.data.lines import JSON_LINES
from quantcli.data.listing import files_under
from quantcli.data.piece import Piece, Reading
from quantcli.data.tensors import read_test_sets
from quantcli.data.text import read_texts
from quantcli.system.errors import DataError, did_you_mean


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path, Sequence[Path], Reading], list[Piece]]
    keys: tuple[str, ...] = ()
    """The keys of the `data` section that it reads, besides `batch_size`."""
    incidental: bool = False
    """Whether such files often lie among other data, as a README does."""


_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")

FORMATS = (
    Format("arrays", (".npz", ".npy"), read_arrays, ("labels",)),
    Format("ONNX tensors", (".pb",), read_test_sets),
    Format("pictures", _PICTURES, read_images, ("image", "labels")),
    Format("sounds", (".wav", ".flac"), read_sounds, ("audio", "labels")),
    Format(
        "texts",
        (".txt", ".csv", ".tsv", *JSON_LINES),
        read_texts,
        ("text", "labels"),
        incidental=True,
    ),
)


def find_files(
    root: Path, companions: Sequence[Path] = ()
) -> tuple[Format, list[Path], list[Path]]:
    """The format of the data at `root`, its files, and the other files that lie among them."""
    files = _files(root, companions)
    found = [(f, [file for file in files if file.suffix.lower() in f.suffixes]) for f in FORMATS]
    found = [(format_, own) for format_, own in found if own]
    found = [(format_, own) for format_, own in found if not format_.incidental] or found
    if not found:
        raise DataError(
            f"{root} {'holds no' if root.is_dir() else 'is not'} data that quantcli reads. Give "
            ".npz or .npy arrays, pictures, .wav or .flac sounds, .txt or .jsonl lines, "
            "ONNX test data sets or file.py:function."
        )
    if len(found) > 1:
        kinds = " and ".join(f"{f.name} ({own[0].relative_to(root)})" for f, own in found)
        raise DataError(f"{root} holds {kinds}. Name a file, or a folder with one kind.")
    format_, own = found[0]
    return format_, own, [file for file in files if file.suffix.lower() not in format_.suffixes]


def _files(root: Path, companions: Sequence[Path]) -> list[Path]:
    try:
        if root.is_file():
            return [root]
        if not root.is_dir():
            near = [str(path) for path in root.parent.glob("*")]
            state = "is not a file or folder" if root.exists() else "does not exist"
            raise DataError(f"{root} {state}.{did_you_mean(str(root), near) or ' Check the path.'}")
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {root}: {error}. Check the path.") from error
    names = {LABELS_FILE, *NAMES, "model.onnx", *(p.name.lower() for p in companions)}
    return [file for file in files_under(root) if file.name.lower() not in names]
