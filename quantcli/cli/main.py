"""The `quantcli` command, and the one place where errors become messages and exit codes."""

import errno
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import click

from quantcli import __version__
from quantcli.cli import batch, commands, config, options, programs
from quantcli.cli.run import abandon, say
from quantcli.cli.stale import remove_earlier_reports
from quantcli.reports.blocks import visible
from quantcli.system.errors import QuantcliError, did_you_mean
from quantcli.system.machine_paths import without_machine_paths
from quantcli.system.threads import NO_TELEMETRY

_SIGNALLED = 128
_SIGPIPE = 13


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """click would cut each summary to what is left of its line."""
        with formatter.section("Commands"):
            formatter.write_dl([(n, c.get_short_help_str(200)) for n, c in self.commands.items()])

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if (
            args[0] not in self.commands
            and not args[0].startswith("-")
            and not ctx.resilient_parsing
        ):
            ctx.fail(f"No such command {args[0]!r}.{did_you_mean(args[0], self.commands)}")
        if args[0] in self.commands and not ctx.resilient_parsing:
            remove_earlier_reports(ctx, self.commands[args[0]], args[1:])
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        for name, value in NO_TELEMETRY.items():
            os.environ.setdefault(name, value)
        signals: list[int] = []
        try:
            with _unwinding_on(signals):
                return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort):
            raise
        except (Exception, KeyboardInterrupt) as error:
            # A library that is interrupted as it loads may raise anything instead.
            if signals or isinstance(error, KeyboardInterrupt):
                say("Interrupted.")
                ctx.exit(_SIGNALLED + (signals[0] if signals else signal.SIGINT))
            if isinstance(error, BrokenPipeError):
                abandon(sys.stdout)
                ctx.exit(_SIGNALLED + _SIGPIPE)
            if isinstance(error, click.ClickException):
                with suppress(OSError):
                    error.show()
                say("", end="")
                ctx.exit(error.exit_code)
            code = error.exit_code if isinstance(error, QuantcliError) else QuantcliError.exit_code
            if code == QuantcliError.exit_code and ctx.meta.get(options.VERBOSE):
                say(without_machine_paths(traceback.format_exc(), Path.cwd()), end="")
            say(f"Error: {visible(_explained(error))}")
            ctx.exit(code)


def _explained(error: Exception) -> str:
    if isinstance(error, QuantcliError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Use smaller batches, or a machine with more memory."
    if isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime":
        return "onnxruntime is not installed. Install it, or another build such as onnxruntime-gpu."
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        remedy = "Check the file and its permissions."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space, or point TMPDIR, where scratch files go, at a larger disk."
        return f"{where}{error.strerror or error}. {remedy}"
    return (
        f"{type(error).__name__}: {error}. This is a fault of quantcli; "
        "please report it with the traceback that -v shows."
    )


@contextmanager
def _unwinding_on(received: list[int]) -> Iterator[None]:
    """SIGTERM unwinds as Ctrl-C does, and both are noted. One that is ignored stays so."""

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise KeyboardInterrupt

    on_main = threading.current_thread() is threading.main_thread()
    numbers = [
        x
        for x in (signal.SIGINT, signal.SIGTERM)
        if on_main and signal.getsignal(x) != signal.SIG_IGN
    ]
    previous = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@click.group(
    cls=_Commands,
    commands=[*commands.ALL, *programs.ALL, batch.command, config.command],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=options.example("quantcli calibrate model.onnx --data samples/ -o model.int8.onnx")
    + "\n\nExit codes: 0 done; 1 a gate or the floor failed; 2 bad usage, config, model or data; "
    "3 a fault of quantcli or the machine.",
)
@click.version_option(__version__, prog_name="quantcli", message="%(prog)s %(version)s")
def main() -> None:
    """Make ONNX models small without making them worse."""
