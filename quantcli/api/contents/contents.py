"""What every kind of folder has to say."""

from collections.abc import Mapping
from pathlib import Path

from quantcli.api.report import Report
from quantcli.model.layout import Layout


class Contents:
    """For the folder `output`, made from the folder `model`. Names lead from either."""

    # Each graph's name, and that of any external data beside it, by its part.
    graphs: dict[str, Path]
    data_names: Mapping[str, str | None]
    # The files that hold the original.
    weights: list[Path]

    def __init__(self, model: Path, layout: Layout, output: Path) -> None:
        self.model, self.layout, self.output = model, layout, output
        self.graphs = {part: graph.relative_to(model) for part, graph in layout.items()}

    def names(self) -> list[Path]:
        """The other files that need a free place."""
        raise NotImplementedError

    def keeps(self, name: str) -> bool:
        """Whether a file of an earlier result stays."""
        return False

    def complete(self, staged: Path, report: Report) -> Report:
        """Add the other files to the `staged` graphs, and say so in the report."""
        raise NotImplementedError
