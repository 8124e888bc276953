"""An exporter's folder, which has to load in the same way as the original."""

import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from quantcli.api.contents.contents import Contents
from quantcli.api.loader_files import data_name, declare_external_data, loader_files, module_folders
from quantcli.api.report import FolderRecord, LeftOut, Report
from quantcli.data.companions import CONFIG
from quantcli.graph.load import read
from quantcli.model.layout import Layout, all_graphs
from quantcli.system import files
from quantcli.system.owned_folder import RECORD


class ForLoaders(Contents):
    def __init__(self, model: Path, layout: Layout, output: Path) -> None:
        super().__init__(model, layout, output)
        self.data_names = {part: data_name(model, graph) for part, graph in layout.items()}
        self.weights = [x for graph in layout.values() for x in (graph, *read(graph).data_files)]
        self._copied = [path.relative_to(model) for path in loader_files(model, layout.values())]

    def names(self) -> list[Path]:
        return [x for x in self._copied if not files.is_copy(self.output / x, self.model / x)]

    def complete(self, staged: Path, report: Report) -> Report:
        model = self.model
        for name in self._copied:
            _copy(model / name, staged / name)
        # A module without settings, such as Normalize, is an empty folder.
        empty = [x for x in module_folders(model) if x.is_dir() and not any(x.iterdir())]
        for place in empty:
            (staged / place.relative_to(model)).mkdir(parents=True, exist_ok=True)
        has_data = [
            graph.name
            for part, graph in self.graphs.items()
            if (staged / graph.parent / str(self.data_names[part])).exists()
        ]
        self.declare(staged, has_data)
        taken = [*empty, *(model / name for name in self._copied)]
        record = FolderRecord(
            copied=tuple(name.as_posix() for name in self._copied),
            left_out=tuple(_left_out(model, model, taken, self.weights)),
        )
        return report.model_copy(update={"folder": record})

    def declare(self, staged: Path, has_data: Collection[str]) -> None:
        declare_external_data(staged / CONFIG, has_data)


def _copy(source: Path, destination: Path) -> None:
    """Nobody may read the copy who may not read the original."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
    destination.chmod(destination.stat().st_mode & (source.stat().st_mode | 0o600))


def _left_out(
    model: Path, folder: Path, copied: Collection[Path], weights: Collection[Path]
) -> Iterator[LeftOut]:
    """A sub-folder of which nothing was taken is one entry."""
    for path in sorted(folder.iterdir()):
        name = path.relative_to(model).as_posix()
        if path in copied or name == RECORD or any(files.same_file(path, x) for x in weights):
            continue
        if any(path in each.parents for each in (*copied, *weights)):
            yield from _left_out(model, path, copied, weights)
        elif path in all_graphs(model):
            yield LeftOut(name=name, reason="it is a graph that was not taken")
        else:
            yield LeftOut(name=name + "/" * path.is_dir(), reason="no known loader needs it")
