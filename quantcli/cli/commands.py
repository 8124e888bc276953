"""The commands that work on one model."""

from pathlib import Path
from typing import Any

import click

from quantcli.cli import options
from quantcli.cli.help import GroupedCommand
from quantcli.cli.run import run


@click.command(
    "calibrate",
    cls=GroupedCommand,
    epilog=options.example(
        "quantcli calibrate model.onnx --data samples/ -o model.int8.onnx",
        "quantcli calibrate model.onnx --data samples/ -o model.int8.onnx --min-sqnr 30 --tune",
        "quantcli calibrate hf://Xenova/all-MiniLM-L6-v2 --data calib.txt --target web -o site",
    ),
)
@options.model
@options.output()
@options.data("Samples to calibrate on. Weight-only and dynamic quantization need none.")
@click.option(
    "--eval-data",
    type=click.Path(readable=False),
    help="Samples to measure drift on.  [default: a part of --data]",
)
@click.option("--bits", metavar="4|8|16|float", help="The width of weights and activations.")
@click.option("--activation-bits", type=int, metavar="N", help="The width of activations alone.")
@click.option("--float16", is_flag=True, help="Convert what is not quantized to float16.")
@options.shape
@click.option("--weight-only", is_flag=True, help="Leave activations in float.")
@click.option("--dynamic", is_flag=True, help="Work out activations' scales on every run.")
@click.option("--threshold", type=float, metavar="X", help="Clip activations to +-X.")
@click.option(
    "--observer",
    metavar="NAME",
    help="How to choose ranges: abs_max, min_max, avg, percentile, entropy, mse or pact.",
)
@click.option(
    "--effort",
    metavar="fast|balanced",
    help="fast skips the accuracy methods.  [default: balanced]",
)
@options.target
@click.option("--tune", is_flag=True, help="Change single layers until the gates hold.")
@click.option(
    "--cache", type=options.PATH, metavar="DIR", help="Keep statistics here between runs."
)
@options.keep_failed
@options.shared
def calibrate(model: Path, data: str | None, output: Path, tune: bool, **flags: Any) -> None:
    """Quantize weights and activations, and measure what that costs.

    \b
    MODEL is one of:
      an .onnx file
      an exporter's folder, such as a language model's or an encoder's with its decoder
      hf://OWNER/NAME, a model on the Hugging Face Hub
      a recording from `quantcli record`, which brings its own data

    \b
    The data is about a hundred real inputs, as one of:
      arrays in .npz or .npy files
      a folder of pictures, or of .wav or .flac sounds
      text in a .txt, .csv, .tsv or .jsonl file
      file.py:function, your own code that yields the inputs
    """
    activations, weight_only = flags.pop("activation_bits"), flags.pop("weight_only")
    if activations is not None and weight_only:
        raise click.UsageError(
            "--weight-only leaves activations in float. Remove --activation-bits."
        )
    if activations is not None or weight_only:
        flags["bits"] = {
            "weights": flags["bits"],
            "activations": "float" if weight_only else activations,
        }
    flags["float_type"] = "float16" if flags.pop("float16") else None
    flags["activation_scales"] = "dynamic" if flags.pop("dynamic") else None
    run("calibrate", model, data, output, tune={"enabled": tune or None}, **flags)


@click.command(
    "quant-embedding",
    cls=GroupedCommand,
    epilog=options.example(
        "quantcli quant-embedding model.onnx -o small.onnx",
        "quantcli quant-embedding model.onnx -o small.onnx --bits 4 --data eval.npz",
    ),
)
@options.model
@options.output()
@options.data("Samples to measure the model's drift on. Optional.", required=False)
@click.option("--bits", type=int, metavar="8|4", help="Width of the codes.  [default: 8]")
@click.option("--threshold", type=float, metavar="X", help="Clip the tables to +-X first.")
@click.option(
    "--effort", metavar="fast|balanced", help="fast skips every search.  [default: balanced]"
)
@options.target
@options.keep_failed
@options.shared
def quant_embedding(model: Path, output: Path, **flags: Any) -> None:
    """Compress embedding tables, on disk and in memory. Needs no data."""
    run("quant_embedding", model, output, **flags)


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
    cls=GroupedCommand,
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
@options.shape
@click.option("--dry-run", is_flag=True, help="Fuse, check and report, but write no model.")
@options.keep_failed
@options.shared
def fuse(model: Path, output: Path | None, **flags: Any) -> None:
    """Fuse operators, and check that the result computes the same."""
    given = {key: flags.pop(key) for key in ("rules", "disable", "max_opset", "runtime_operators")}
    section = {key: value for key, value in given.items() if value is not None}
    run("fuse", model, output, fusion=section or None, **flags)


@click.command(
    "compare",
    cls=GroupedCommand,
    epilog=options.example(
        "quantcli compare model.onnx model.int8.onnx --data eval/ --min-sqnr 20"
    ),
)
@click.argument("reference", type=options.PATH)
@click.argument("candidate", type=options.PATH)
@options.data("The samples to measure on.", required=True)
@options.shared
def compare(reference: Path, candidate: Path, data: str, **flags: Any) -> None:
    """Measure the drift between two models, from any tool."""
    run("compare", reference, candidate, data, **flags)


@click.command("inspect", epilog=options.example("quantcli inspect model.int8.onnx -v"))
@options.model
@options.running
def inspect(model: Path, **flags: Any) -> None:
    """Show a model's inputs, weights, scales and kernels."""
    run("inspect", model, **flags)


ALL = (calibrate, quant_embedding, fuse, compare, inspect)
