"""`quantcli quant-embedding`."""

from pathlib import Path
from typing import Any

import click

from quantcli.cli import options
from quantcli.cli.run import run
from quantcli.cli.startup import import_onnx_ir


@click.command(
    "quant-embedding",
    epilog=options.example(
        "quantcli quant-embedding model.onnx -o small.onnx",
        "quantcli quant-embedding model.onnx -o small.onnx --bits 4 --data eval.npz",
    ),
)
@options.model
@options.output
@options.data("Samples to measure the model's drift on. Optional.", required=False)
@click.option("--bits", type=int, metavar="8|4", help="Width of the codes.  [default: 8]")
@click.option("--threshold", type=float, metavar="X", help="Clip the tables to +-X first.")
@click.option(
    "--effort", metavar="fast|balanced", help="fast skips every search.  [default: balanced]"
)
@options.target
@options.keep_failed
@options.shared
def command(model: Path, output: Path, **flags: Any) -> None:
    """Compress embedding tables, on disk and in memory. Needs no data."""
    import_onnx_ir()
    from quantcli.api.quant_embedding import quant_embedding

    run(quant_embedding, model, output, **flags)
