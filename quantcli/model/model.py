"""A model is its graphs and a driver. A file is one graph."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from quantcli import registry
from quantcli.config.data import Data
from quantcli.graph.load import Source
from quantcli.model.driver import Driver, Graphs
from quantcli.model.layout import WHOLE


@dataclass(frozen=True)
class Model:
    """`path` is its file, or the folder of graphs that each play a part."""

    path: Path
    graphs: Graphs
    driver: Driver

    @classmethod
    def of(cls, path: Path, graphs: Graphs, settings: Data) -> Self:
        """With the first driver in the registry that recognises the graphs."""
        kinds = (registry.load(entry) for entry in registry.DRIVERS.values())
        driver = next(filter(None, (kind.recognise(path, graphs, settings) for kind in kinds)))
        return cls(graphs[WHOLE].path if WHOLE in graphs else path, graphs, driver)

    @property
    def main(self) -> Source:
        return self.graphs[self.driver.main]

    @property
    def entry(self) -> Source:
        return self.graphs[self.driver.entry]

    @property
    def has_parts(self) -> bool:
        return WHOLE not in self.graphs

    @property
    def stored_bytes(self) -> int:
        return sum(x.stored_bytes for x in self.graphs.values()) + self.driver.other_bytes

    def digest(self) -> str:
        """A short hash of the files, to tell one model from another."""
        digests = [source.digest() for source in self.graphs.values()]
        if not self.has_parts:
            return digests[0]
        return hashlib.sha256("".join(digests).encode()).hexdigest()[: len(digests[0])]

    def prefix(self, part: str) -> str:
        """What stands before the name of one of this graph's nodes, in a report or a config."""
        return f"{self.driver.name_of(part)}: " if self.has_parts else ""
