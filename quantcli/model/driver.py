"""What a driver is. This base is the plain one, which runs one graph once for each batch."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from quantcli.config.data import Data
from quantcli.data.batches import Batches
from quantcli.data.companions import Companions
from quantcli.graph.load import Source
from quantcli.model.layout import WHOLE
from quantcli.model.outputs import Results
from quantcli.runtime.made_up import made_up_batches
from quantcli.runtime.samples import Batch, InputSpec
from quantcli.runtime.session import Runtime, Session

# Both are keyed by each graph's part in the model.
Graphs = Mapping[str, Source]
Sessions = Mapping[str, Session]
# What the original and a candidate gave for one batch.
Pair = tuple[Results, Results]


class Driver:
    """Runs a model's graphs on a sample, and says what each of them is fed."""

    # The graph that gives the model's answers.
    main = WHOLE
    # The graph that the data is prepared for, and the data's inputs if they are not that graph's.
    entry = WHOLE
    sample_inputs: Sequence[InputSpec] | None = None
    # The model's task, where the way that it is run shows that.
    task = "auto"
    # Those of graphs that belong to the model, but that were not read.
    other_bytes = 0

    def __init__(self, graphs: Graphs, settings: Data) -> None:
        self.graphs = graphs

    @classmethod
    def recognise(cls, path: Path, graphs: Graphs, settings: Data) -> Self | None:
        """The driver, if the graphs at `path` are run in its way."""
        return cls(graphs, settings)

    def name_of(self, part: str) -> str:
        """What a graph is called in reports and configs."""
        return self.graphs[part].path.name

    def task_of(self, part: str) -> str | None:
        """The task of one graph by itself, unless that is left to the config."""
        return self.task

    def can_fix(self, part: str, input_name: str) -> bool:
        """Whether this input may have one shape in every run."""
        return True

    def samples(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """The data in the batches that `run` takes."""
        return batches

    def made_up(self, seed: int, runtime: Runtime) -> Sequence[Batch]:
        """Batches to compare on without data. Raises `DataError` if the model runs on none."""
        source = self.graphs[self.entry]
        head_size = Companions(source).head_size
        return made_up_batches(source.model, seed, runtime, for_drift=True, head_size=head_size)

    def fed(self, load: Callable[[], Sessions], batches: Batches) -> Mapping[str, Batches]:
        """What each graph is fed while the original, which `load` gives, runs on the data."""
        return {WHOLE: batches}

    def run(self, sessions: Sessions, batch: Batch) -> Results:
        session = sessions[WHOLE]
        outputs = session.run(batch)
        return Results(outputs, [session.last_seconds])

    def follow(self, sessions: Sessions, batch: Batch, want: Results, last: Pair | None) -> Results:
        """Run a candidate so that its results line up with the original's, `want`.

        `last` is what the two gave for the batch before.
        """
        return self.run(sessions, batch)
