"""Removing an earlier run's reports first, so that a refused run leaves no old verdict standing."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import click

from quantcli.reports.blocks import visible
from quantcli.system import seals
from quantcli.system.files import same_file, settled

_FORMATS = (".json", ".html", ".md", ".xml")
_CONFIGS = (".yaml", ".yml")
_MODES = "quantcli.modes"


def remove_earlier_reports(
    parent: click.Context, command: click.Command, arguments: Sequence[str]
) -> None:
    """Only those that their seal shows to be ours.

    The command line and its config may both be wrong, so a file that either mentions stays.
    """
    context = click.Context(
        command, parent, resilient_parsing=True, ignore_unknown_options=True, allow_extra_args=True
    )
    given, others, _ = command.make_parser(context).parse_args(list(arguments))
    if given.get("help") or given.get("list_rules"):
        return
    reports = list(map(Path, _texts([given.pop("reports", None)])))
    if command.name == "batch" and isinstance(output := given.get("output"), str):
        from quantcli.batch.summary import summary_files

        shard = "".join(_texts([given.get("shard")])).partition("/")
        reports += summary_files(Path(output), (shard[0], shard[2]) if shard[1] else None)
    inputs = [Path(text.rpartition("=")[2]) for text in _texts([*given.values(), others])]
    configs = [*_texts([given.get("config"), given.get("jobs_file")])]
    for path in map(settled, reports):
        with suppress(OSError, ValueError):
            if path.suffix.lower() in _FORMATS and path.is_file():
                mentioned = any(_mentions(Path(config), path) for config in configs)
                if not mentioned and not any(same_file(path, other) for other in inputs):
                    remove_report(path, parent)


def remove_report(path: Path, context: click.Context) -> None:
    """Its successor gets its permissions, from `restore_permissions`."""
    standing = seals.standing(path)
    if standing in ("ours", "unsealed"):
        context.meta.setdefault(_MODES, {})[path] = path.stat().st_mode
    if standing == "ours":
        path.unlink()
    elif remark := seals.set_aside_unsealed(path):
        click.echo(visible(remark), err=True)


def restore_permissions(path: Path, context: click.Context) -> None:
    if mode := context.meta.get(_MODES, {}).get(path):
        with suppress(OSError):
            path.chmod(mode)


def _texts(values: Sequence[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | tuple):
            yield from _texts(value)


def _mentions(config: Path, report: Path) -> bool:
    """Whether the config, or one beside it that a jobs file could name, has it as a baseline."""
    if report.suffix.lower() != ".json" or not config.is_file():
        return False
    text = config.read_bytes().replace(b"\0", b"")  # which serves for UTF-16 too
    named = [x for x in config.parent.iterdir() if x.suffix in _CONFIGS and x.name.encode() in text]
    texts = [text, *(path.read_bytes() for path in named)]
    return any(report.name.encode() in each for each in texts)
