"""The models of a recorded program. Its own code lies between them, so each is run by itself."""

from pathlib import Path
from typing import Self

from quantcli.config.data import Data
from quantcli.config.schema import Config
from quantcli.data.batches import Batches
from quantcli.data.recorded import recorded_batches
from quantcli.model.driver import Driver, Graphs
from quantcli.model.layout import recorded_part
from quantcli.program.manifest import RECORDING, is_recording, read_manifest
from quantcli.runtime.session import input_specs


class Recorded(Driver):
    """`graphs` are those of the `entries` that are to be quantized."""

    def __init__(self, folder: Path, graphs: Graphs, settings: Data) -> None:
        super().__init__(graphs, settings)
        self._folder = folder
        self.main = self.entry = next(iter(graphs))
        self.entries = {recorded_part(x): x for x in read_manifest(folder / RECORDING)}
        self.other_bytes = sum(x.bytes for part, x in self.entries.items() if part not in graphs)

    @classmethod
    def recognise(cls, path: Path, graphs: Graphs, settings: Data) -> Self | None:
        return cls(path, graphs, settings) if is_recording(path) else None

    def name_of(self, part: str) -> str:
        return self.entries[part].name

    def task_of(self, part: str) -> str | None:
        return None

    def calls_of(self, part: str, config: Config) -> Batches:
        inputs = input_specs(self.graphs[part].model)
        entry = self.entries[part]
        return recorded_batches(self._folder, entry, inputs, config.max_samples, config.seed)
