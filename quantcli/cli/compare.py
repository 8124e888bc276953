"""`quantcli compare`."""

from pathlib import Path
from typing import Any

import click

from quantcli.cli import options
from quantcli.cli.run import run
from quantcli.cli.startup import import_onnx_ir


@click.command(
    "compare",
    epilog=options.example(
        "quantcli compare model.onnx model.int8.onnx --data eval/ --min-sqnr 20"
    ),
)
@click.argument("reference", type=options.PATH)
@click.argument("candidate", type=options.PATH)
@options.data("The samples to measure on.", required=True)
@options.shared
def command(reference: Path, candidate: Path, data: str, **flags: Any) -> None:
    """Measure the drift between two models, from any tool."""
    import_onnx_ir()
    from quantcli.api.compare import compare

    run(compare, reference, candidate, data, **flags)
