"""The arguments and flags that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from quantcli.registry import TARGETS, TASKS

F = TypeVar("F", bound=Callable[..., Any])
VERBOSE = "quantcli.verbose"

# Whoever reads a path says what is wrong with it, so click only completes the name.
PATH = click.Path(path_type=Path, readable=False)


def example(*commands: str) -> str:
    """An epilog that click leaves unwrapped."""
    lines = "".join(f"\n  {command}" for command in commands)
    return f"\b\nExample{'s' if len(commands) > 1 else ''}:{lines}"


def _stacked(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _note_verbose(ctx: click.Context, _: click.Parameter, value: bool) -> bool:
    ctx.meta[VERBOSE] = value
    return value


def data(help: str, required: bool = False) -> Callable[[F], F]:
    """`--data`, as a string, since it may be `file.py:function`."""
    path = click.Path(readable=False)
    return click.option("--data", type=path, required=required, help=help)


def output(help: str = "The file or folder to write.", metavar: str = "PATH") -> Callable[[F], F]:
    return click.option("-o", "--output", type=PATH, metavar=metavar, required=True, help=help)


model = click.argument("model", type=PATH)
target = click.option(
    "--target",
    metavar="NAME",
    help=f"The runtime that will serve it: {', '.join(TARGETS)}.  [default: ort-cpu]",
)


def _pairs(_: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    split = [
        each.rpartition("=") if flag.name == "shapes" else each.partition("=") for each in given
    ]
    if not all(name and value for name, _, value in split):
        raise click.BadParameter(f"Write it as {flag.metavar}.")
    return {name: value for name, _, value in split}


shape = click.option(
    "--shape",
    "shapes",
    metavar="NAME=1x3x320x320",
    multiple=True,
    callback=_pairs,
    help="Fix an input's shape. Repeatable.",
)
keep_failed = click.option(
    "--keep-failed", is_flag=True, help="Write the model even if it fails a gate or the floor."
)
show_samples = click.option(
    "--show-samples",
    is_flag=True,
    default=None,
    help="Let pictures and text from the data into the reports.",
)
verbosity = _stacked(
    click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors."),
    click.option(
        "-v",
        "--verbose",
        is_flag=True,
        callback=_note_verbose,
        help="Show every layer and detail, and the traceback of a fault.",
    ),
)
reports = click.option(
    "--report",
    "reports",
    type=PATH,
    metavar="FILE",
    multiple=True,
    help="Write a .json, .html, .md or .xml (JUnit) report. Repeatable.",
)
config = click.option("-c", "--config", type=PATH, metavar="FILE", help="YAML settings; flags win.")
min_agreement = click.option(
    "--min-agreement",
    type=float,
    metavar="X",
    help="Fail if the agreement with the original, from 0 to 1, is under this.",
)
max_size = click.option(
    "--max-size", type=float, metavar="X", help="Fail if over this share of the original's size."
)
max_latency = click.option(
    "--max-latency", type=float, metavar="X", help="Fail if over this share of the original's time."
)
baseline = click.option(
    "--baseline", type=PATH, metavar="FILE", help="Fail on falling behind this JSON report."
)
running = _stacked(
    reports,
    click.option(
        "--graph",
        "graphs",
        metavar="NAME",
        multiple=True,
        callback=lambda _, __, given: given or None,
        help="A graph to take, if a folder has several. Repeatable.",
    ),
    click.option("--threads", type=int, metavar="N", help="Threads to use.  [default: all cores]"),
    click.option("--provider", metavar="NAME", help="onnxruntime's provider.  [default: CPU]"),
    click.option(
        "--provider-option",
        "provider_options",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_pairs,
        help="An option of the provider. Repeatable.",
    ),
    click.option("--provider-library", type=PATH, metavar="FILE", help="A plugin provider's file."),
    verbosity,
)
# Every flag here is taken care of by `run`.
shared = _stacked(
    config,
    click.option(
        "--min-sqnr",
        type=float,
        metavar="DB",
        help="Fail if an output's signal-to-noise ratio is under this.",
    ),
    min_agreement,
    click.option(
        "--task", metavar="NAME", help=f"What the model does: {', '.join(TASKS)}.  [default: auto]"
    ),
    max_size,
    max_latency,
    baseline,
    click.option(
        "--tokenizer",
        type=PATH,
        metavar="FILE",
        help="The tokenizer.json for text.  [default: beside the model]",
    ),
    click.option(
        "--seed", type=int, metavar="N", help="The seed of every random choice.  [default: 0]"
    ),
    show_samples,
    running,
)
