"""The commands that run a user's program."""

from pathlib import Path
from typing import Any

import click

from quantcli.cli import options
from quantcli.cli.run import run, say
from quantcli.reports.blocks import counted, size, visible

_COMMAND = click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")


@click.command(
    "record",
    context_settings={"allow_interspersed_args": False},
    epilog=options.example(
        "quantcli record -o recording -- python app.py samples/",
        "quantcli calibrate recording -o small",
    ),
)
@options.output("The recording to write.", "DIR")
@click.option(
    "--max-calls",
    type=click.IntRange(2),
    default=256,
    show_default=True,
    metavar="N",
    help="The most calls to keep of each model.",
)
@click.option(
    "--max-megabytes",
    type=click.FloatRange(0, 1e9, min_open=True),
    default=256,
    show_default=True,
    metavar="X",
    help="The most inputs to keep of each model.",
)
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
@_COMMAND
def record(
    output: Path, max_calls: int, max_megabytes: float, quiet: bool, command: tuple[str, ...]
) -> None:
    """Run a Python program, and keep its models and a sample of their inputs.

    The program runs once and unchanged, in its own environment. Its streams, signals and exit code
    pass through. The recording holds your data, so only you can read it.
    """
    from quantcli.program import launch
    from quantcli.program.inside.spool import Limits
    from quantcli.program.record import record as record_program

    done = record_program(command, output, Limits(max_calls, round(max_megabytes * 1e6)))
    code = done.code if done.code >= 0 else launch.SIGNALLED - done.code
    if done.error:
        say(f"Error: {visible(str(done.error))}")
        click.get_current_context().exit(code or done.error.exit_code)
    for entry in done.entries:
        if not quiet:
            kept = f"{entry.kept:,} of {counted(entry.calls, 'call')} kept"
            say(visible(f"  {entry.name}: {size(entry.bytes).text}, {kept}"))
        for problem in entry.problems:
            say(visible(f"Warning: {entry.name} is not fully recorded, since {problem}."))
    if done.code:
        say(f"Warning: The program {launch.ending(done.code)}. Its calls until then are recorded.")
    if not quiet:
        say(visible(f"Recorded {counted(len(done.entries), 'model')} in {output}"))
    click.get_current_context().exit(code)


@click.command(
    "replay",
    epilog=options.example(
        "quantcli replay small --min-agreement 0.98 -- python app.py other-samples/"
    ),
)
@click.argument("models", type=options.PATH)
@_COMMAND
@options.config
@options.min_agreement
@options.max_size
@options.max_latency
@options.baseline
@options.show_samples
@options.reports
@options.verbosity
def replay(models: Path, command: tuple[str, ...], **flags: Any) -> None:
    """Run a program with its own models and with new ones, and compare what it prints.

    MODELS is the folder that `calibrate` made from a recording. Give the program its original
    models, as always; quantcli swaps them as they are loaded.

    This runs the program more than once: twice if its lines stay the same, and otherwise once more
    and then once for each model. So whatever else it does, such as writing files, happens as often.
    """
    run("replay", models, command, **flags)


ALL = (record, replay)
