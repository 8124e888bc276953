"""`quantcli fuse`."""

from pathlib import Path
from typing import Any

import click

from quantcli.cli import options
from quantcli.cli.run import run
from quantcli.cli.startup import import_onnx_ir


def _list_rules(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if not wanted:
        return
    from quantcli.fusion.rule import Stage
    from quantcli.fusion.rules import RULES

    page = ctx.make_formatter()
    for title, own in (("Standard operators", False), ("With --runtime-operators", True)):
        with page.section(title):
            page.write_dl([(r.name, r.summary) for r in RULES if (r.stage == Stage.RUNTIME) == own])
    click.echo(page.getvalue(), nl=False)
    ctx.exit()


def _names(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    return [name.strip() for names in given for name in names.split(",")] or None


@click.command(
    "fuse",
    epilog=options.example(
        "quantcli fuse model.onnx -o fused.onnx",
        "quantcli fuse model.onnx --dry-run --disable gelu,layer_norm",
    ),
)
@options.model
@click.option("-o", "--output", type=options.PATH, metavar="FILE", help="Where to write the model.")
@options.data("Inputs to check the result on.  [default: made up]")
@click.option("--rules", metavar="NAMES", multiple=True, callback=_names, help="Only these rules.")
@click.option("--disable", metavar="NAMES", multiple=True, callback=_names, help="Not these rules.")
@click.option(
    "--list-rules",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_rules,
    help="Describe the rules and exit.",
)
@click.option("--max-opset", type=int, metavar="N", help="Never raise the opset above this.")
@click.option(
    "--runtime-operators",
    is_flag=True,
    default=None,
    help="Also use onnxruntime's own fused operators.",
)
@click.option("--dry-run", is_flag=True, help="Fuse, check and report, but write no model.")
@options.keep_failed
@options.shared
def command(model: Path, output: Path | None, **flags: Any) -> None:
    """Fuse operators, and check that the result computes the same."""
    import_onnx_ir()
    from quantcli.api.fuse import fuse

    given = {key: flags.pop(key) for key in ("rules", "disable", "max_opset", "runtime_operators")}
    section = {key: value for key, value in given.items() if value is not None}
    run(fuse, model, output, fusion=section or None, **flags)
