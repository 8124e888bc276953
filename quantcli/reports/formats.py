"""Report files: the extension chooses the format."""

from collections.abc import Callable
from pathlib import Path

from quantcli.api.report import Report
from quantcli.core.errors import InputError
from quantcli.core.files import write_atomic
from quantcli.reports import html, junit, markdown
from quantcli.reports.document import page_of, title_of

_FORMATS: dict[str, Callable[[Report], str]] = {
    ".json": lambda report: report.model_dump_json(indent=2) + "\n",
    ".html": lambda report: html.render(page_of(report)),
    ".md": lambda report: markdown.render(page_of(report)),
    ".xml": lambda report: junit.render([junit.suite_of(report, title_of(report))]),
}


def check_format(path: Path) -> None:
    """Refuse a name whose extension is none of the formats."""
    if path.suffix.lower() not in _FORMATS:
        known = ", ".join(_FORMATS)
        raise InputError(f"Cannot tell the format of the report {path}. End it in one of {known}.")


def write_report(report: Report, path: Path) -> None:
    """Replace `path` with the report."""
    check_format(path)
    write_atomic(path, _FORMATS[path.suffix.lower()](report))
