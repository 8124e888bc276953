"""Statistics kept between runs: one file each, in a folder for each model and data set."""

import dataclasses
import hashlib
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from quantcli.calibration.requests import RowSample
from quantcli.core.files import open_atomic

FORMAT_VERSION = 1
S = TypeVar("S")


class Cache:
    """`identity` is everything that the statistics depend on, other than the request."""

    def __init__(self, folder: Path, identity: Iterable[str]) -> None:
        self._identity = _digest(repr((FORMAT_VERSION, *identity)))
        self._folder = folder / self._identity
        self.hits = self.misses = self.rejected = 0

    def read(self, key: str, kind: type[S]) -> S | None:
        """The stored statistic, unless it is missing, damaged or made for something else."""
        path = self._path(key)
        if not path.exists():
            self.misses += 1
            return None
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            if arrays.pop("seal").item() != self._seal(key, arrays):
                raise ValueError("the seal does not match")
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, TypeError, zipfile.error):
            self.rejected += 1
            return None
        self.hits += 1
        statistic = kind()
        if isinstance(statistic, RowSample):
            statistic.extend(arrays["rows"])
            return statistic
        return kind(**{name: x if x.ndim else x.item() for name, x in arrays.items()})

    def write(self, key: str, statistic: Any) -> None:
        if isinstance(statistic, RowSample):
            arrays = {"rows": statistic.read()}
        else:
            arrays = {name: np.asarray(x) for name, x in dataclasses.asdict(statistic).items()}
        sealed: dict[str, Any] = {"seal": self._seal(key, arrays), **arrays}
        self._folder.mkdir(parents=True, exist_ok=True)
        with open_atomic(self._path(key)) as file:
            np.savez(file, **sealed)

    def summary(self) -> str:
        rebuilt = f", {self.rejected} stale or damaged and rebuilt" if self.rejected else ""
        return f"{self.hits} statistics reused, {self.misses} collected{rebuilt}"

    def _path(self, key: str) -> Path:
        return self._folder / f"{_digest(key)}.npz"

    def _seal(self, key: str, arrays: dict[str, Any]) -> str:
        seal = hashlib.sha256(f"{self._identity} {key}".encode())
        for name, x in sorted(arrays.items()):
            seal.update(f"{name} {x.dtype} {x.shape}".encode() + x.tobytes())
        return seal.hexdigest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
