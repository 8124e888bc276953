"""Every model of a recording, and the list by which `replay` knows them. None of the calls."""

import shutil
from pathlib import Path

from quantcli.api.contents.contents import Contents
from quantcli.api.loader_files import data_name
from quantcli.api.report import Report
from quantcli.model.layout import Layout
from quantcli.program.manifest import RECORDING, RESULT, read_manifest, write_manifest


class ForProgram(Contents):
    def __init__(self, model: Path, layout: Layout, output: Path) -> None:
        super().__init__(model, layout, output)
        self._entries = read_manifest(model / RECORDING)
        self.weights = [model / name for entry in self._entries for name in entry.files]
        self.data_names = {part: self._data_name(graph) for part, graph in layout.items()}

    def _data_name(self, graph: Path) -> str | None:
        """None if another model shares that file, since one that is only copied still needs it."""
        name = data_name(self.model, graph)
        return None if self.weights.count(graph.with_name(name)) > 1 else name

    def names(self) -> list[Path]:
        return [Path(RESULT), *(Path(entry.name) for entry in self._entries)]

    def complete(self, staged: Path, report: Report) -> Report:
        for entry in self._entries:
            for name in () if (staged / entry.name).exists() else entry.files:
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.model / name, staged / name)
        write_manifest(staged / RESULT, self._entries)
        return report
