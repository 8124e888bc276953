"""A place for each of a program's models in one folder, under the model's own file name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_DIGEST_LETTERS = 8


@dataclass(frozen=True)
class Loaded:
    digest: str
    path: Path
    # Of its external data.
    locations: tuple[str, ...]


def folders_for(models: Sequence[Loaded]) -> list[PurePosixPath]:
    """None, unless names collide. Then it is as much of the model's own path as sets it apart."""
    depths = [0] * len(models)
    while True:
        folders = [_folder(model, depth) for model, depth in zip(models, depths, strict=True)]
        users = defaultdict[str, set[int]](set)
        for index, (model, folder) in enumerate(zip(models, folders, strict=True)):
            for name in (model.path.name, *model.locations):
                users[(folder / name).as_posix().casefold()].add(index)
        colliding = {
            index
            for name, indices in users.items()
            if _collide([models[index] for index in indices], name)
            for index in indices
            if depths[index] < len(models[index].path.parts)
        }
        if not colliding:
            return folders
        for index in colliding:
            depths[index] += 1


def _collide(models: Sequence[Loaded], name: str) -> bool:
    """Graphs from one folder may share a file of external data."""
    is_graph = any(PurePosixPath(name).name == model.path.name.casefold() for model in models)
    folders = {model.path.parent if model.path.is_absolute() else model.digest for model in models}
    return len(models) > 1 and (is_graph or len(folders) > 1)


def _folder(model: Loaded, depth: int) -> PurePosixPath:
    """Where no path tells two models apart, as when a file was written anew, the digest does."""
    parents = model.path.parent.parts[1:]
    if depth > len(parents):
        return PurePosixPath(model.digest[:_DIGEST_LETTERS])
    return PurePosixPath(*parents[len(parents) - depth :])
