"""`quantcli config`."""

import json
from importlib import resources
from pathlib import Path

import click

from quantcli.cli import options
from quantcli.reports.blocks import visible
from quantcli.system.errors import InputError
from quantcli.system.files import check_writable, settled, write_atomic

_CONFIGURED = ("calibrate", "quant-embedding", "fuse", "compare", "replay")


@click.group(
    "config",
    epilog=options.example(
        "quantcli config init -o quantcli.yaml", "quantcli config check quantcli.yaml"
    ),
)
def command() -> None:
    """Start, check or describe a config file."""


@command.command(epilog=options.example("quantcli config init -o quantcli.yaml"))
@click.option("-o", "--output", type=options.PATH, metavar="FILE", help="Write it to a new file.")
def init(output: Path | None) -> None:
    """Print a commented config to start from."""
    text = resources.files("quantcli.config").joinpath("starter.yaml").read_text("utf-8")
    if output is None:
        click.echo(text, nl=False)
        return
    check_writable(output := settled(output))
    if output.exists():
        raise InputError(f"{output} already exists. Remove it, or choose another name.")
    write_atomic(output, text)
    click.echo(visible(f"Wrote {output}."))


@command.command(epilog=options.example("quantcli config check quantcli.yaml --command calibrate"))
@click.argument("file", type=options.PATH)
@click.option(
    "--command",
    "only",
    type=click.Choice(_CONFIGURED, case_sensitive=False),
    help="The command that it must suit.  [default: any]",
)
def check(file: Path, only: str | None) -> None:
    """Check a config without a model, and name the commands that it suits."""
    from quantcli.config.resolve import commands_for

    suited = commands_for(file, [only] if only else _CONFIGURED)
    click.echo(visible(f"{file} is valid for {', '.join(suited)}."))


@command.command(epilog=options.example("quantcli config schema > quantcli.schema.json"))
def schema() -> None:
    """Print the JSON Schema of a config, for editors."""
    from quantcli.config.json_schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))
