"""Make the README's pictures from a real run. `make pictures` runs this."""

import io
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from quantcli import Report
from quantcli.reports.document import page_of
from quantcli.reports.terminal import show_page
from tests.reports.browser import chromium

HERE = Path(__file__).resolve().parent
SAMPLE = HERE.parents[1] / "sample_models" / "resnet_mini"
COMMAND = (
    "calibrate model.onnx --data calib.npz --eval-data eval.npz -o model.int8.onnx --min-sqnr 25"
    " --show-samples"
)
COLUMNS, LINE_PIXELS, SCALE = 104, 19, 1.25
GREY, RED, GREEN, YELLOW = (220, 226, 232), (255, 122, 122), (86, 196, 125), (237, 169, 74)
THEME = TerminalTheme((22, 27, 34), GREY, [GREY, RED, GREEN, YELLOW, GREY, GREY, GREY, GREY])
FRAME = f"""<meta charset="utf-8"><body style="margin: 16px 20px; overflow: hidden;
background: {{background}}; color: {{foreground}}">
<pre style="margin: 0; font: 13px/{LINE_PIXELS}px 'DejaVu Sans Mono', monospace">{{code}}</pre>"""


def photograph(page: Path, width: int, height: int, name: str) -> None:
    raw = page.with_suffix(".png")
    size = [f"--window-size={width},{height}", f"--force-device-scale-factor={SCALE}"]
    chromium(*size, "--hide-scrollbars", f"--screenshot={raw}", page.as_uri())
    with Image.open(raw) as picture:
        few = picture.convert("RGB").quantize(
            255, Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE
        )
        few.save(HERE / name, optimize=True)


def main(folder: Path) -> None:
    for name in ("model.onnx", "calib.npz", "eval.npz"):
        (folder / name).symlink_to(SAMPLE / name)
    reports = ["--report", "report.json", "--report", "report.html"]
    command = [sys.executable, "-m", "quantcli", *shlex.split(COMMAND), *reports]
    subprocess.run(command, cwd=folder, check=True)
    photograph(folder / "report.html", 1160, 1400, "report.png")

    screen = Console(file=io.StringIO(), width=COLUMNS, record=True)
    screen.print(Text.assemble(("$ ", "green"), f"quantcli {COMMAND}\n"))
    show_page(page_of(Report.model_validate_json((folder / "report.json").read_bytes())), screen)
    lines = screen.export_text(clear=False).count("\n")
    screen.save_html(
        str(folder / "terminal.html"), theme=THEME, code_format=FRAME, inline_styles=True
    )
    photograph(folder / "terminal.html", 8 * COLUMNS + 24, LINE_PIXELS * lines + 32, "terminal.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
