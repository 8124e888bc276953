"""`quantcli calibrate`."""

from pathlib import Path
from typing import Any

import click

from quantcli.cli import options
from quantcli.cli.run import run
from quantcli.cli.startup import import_onnx_ir


@click.command(
    "calibrate",
    epilog=options.example(
        "quantcli calibrate model.onnx --data samples/ -o model.int8.onnx",
        "quantcli calibrate model.onnx --data samples/ -o model.int8.onnx --min-sqnr 30 --tune",
    ),
)
@options.model
@options.output
@options.data("Samples to calibrate on. Weight-only and dynamic quantization need none.")
@click.option(
    "--eval-data",
    type=click.Path(readable=False),
    help="Samples to measure drift on.  [default: an eighth of --data]",
)
@click.option(
    "--bits", type=int, metavar="4|8|16", help="Of weights and activations.  [default: 8]"
)
@click.option("--threshold", type=float, metavar="X", help="Clip activations to +-X.")
@click.option(
    "--observer",
    metavar="NAME",
    help="abs_max, min_max, avg, percentile, entropy, mse or pact.  [default: auto]",
)
@click.option(
    "--effort",
    metavar="fast|balanced",
    help="fast skips the accuracy methods.  [default: balanced]",
)
@options.target
@click.option("--tune", is_flag=True, help="Raise layers' precision until the gates hold.")
@click.option(
    "--cache", type=options.PATH, metavar="DIR", help="Keep statistics here between runs."
)
@options.keep_failed
@options.shared
def command(model: Path, data: str | None, output: Path, tune: bool, **flags: Any) -> None:
    """Quantize weights and activations, and measure what that costs."""
    import_onnx_ir()
    from quantcli.api.calibrate import calibrate

    run(calibrate, model, data, output, tune={"enabled": tune or None}, **flags)
