"""Report files: the extension chooses the format."""

import json
from collections.abc import Callable
from pathlib import Path

from quantcli.api.report import Report
from quantcli.reports import html, junit, markdown
from quantcli.reports.document import page_of, title_of
from quantcli.system.errors import InputError
from quantcli.system.seals import BLANK, write_sealed


def _json(report: Report) -> str:
    """Not pydantic's own, which refuses a file name that is not valid Unicode."""
    strict = json.loads(
        json.dumps(report.model_dump() | {"seal": BLANK}), parse_constant=lambda _: None
    )
    return json.dumps(strict, indent=2, ensure_ascii=False) + "\n"


_FORMATS: dict[str, Callable[[Report], str]] = {
    ".json": _json,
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
    check_format(path)
    write_sealed(path, _FORMATS[path.suffix.lower()](report))
