"""`quantcli inspect`."""

from pathlib import Path
from typing import Any

import click

from quantcli.cli import options
from quantcli.cli.run import run
from quantcli.cli.startup import import_onnx_ir


@click.command("inspect", epilog=options.example("quantcli inspect model.int8.onnx -v"))
@options.model
@options.running
def command(model: Path, **flags: Any) -> None:
    """Show a model's inputs, weights, scales and kernels."""
    import_onnx_ir()
    from quantcli.api.inspect import inspect

    run(inspect, model, **flags)
