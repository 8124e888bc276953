"""One self-contained HTML page."""

import base64
import hashlib
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from quantcli.reports import blocks, charts
from quantcli.reports.document import Page
from quantcli.system.seals import BLANK


def render(page: Page) -> str:
    """Text is escaped, and the page's policy lets nothing run or load but its own script."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["visible"] = blocks.visible
    script = _asset("page.js")
    return environment.from_string(_asset("page.html")).render(
        page=page,
        seal=BLANK,
        blocks=blocks,
        charts=charts,
        kind=lambda block: type(block).__name__,
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
