"""Writing all of a candidate's graphs, none of which has its name yet."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from quantcli.evaluate.job import Job
from quantcli.graph.save import Staged, staged
from quantcli.model.runner import Rewritten
from quantcli.system.scratch import working_folder


@contextmanager
def staged_graphs(job: Job, graphs: Rewritten, is_trial: bool) -> Iterator[dict[str, Staged]]:
    """Beside the job's outputs. A trial is never committed, so it goes to a scratch folder."""
    with ExitStack() as stack:
        scratch = None
        if is_trial:
            scratch = stack.enter_context(working_folder(Path(tempfile.gettempdir())))
        written: dict[str, Staged] = {}
        for part, graph in graphs.items():
            source, output = job.model.graphs[part], job.outputs.get(part)
            path, data_name = (output.path, output.data_name) if output else (source.path, None)
            if scratch:
                path = scratch / str(len(written)) / path.name
            written[part] = stack.enter_context(staged(graph, path, source, data_name))
        yield written
