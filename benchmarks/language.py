"""What an exporter's folder costs to quantize, and what comes of it.

The folder is NAME/model/, beside calib.txt and eval.txt, or calib/ and eval/.
"""

import argparse
import json
import shlex
from pathlib import Path

from benchmarks.process import QUANTCLI, machine, measure, save, table

_COLUMNS = ("KL", "MB", "Prefill", "Decode", "Seconds", "Peak to the model's size")


def _data(folder: Path, part: str) -> Path:
    return folder / part if (folder / part).is_dir() else folder / f"{part}.txt"


def _row(folder: Path, flags: str, output: Path) -> list[str]:
    model, report = folder / "model", output.with_suffix(".json")
    given = ["--data", _data(folder, "calib"), *shlex.split(flags)]
    cost = measure(QUANTCLI, "calibrate", model, "-o", output, *given)
    judged = ["--data", _data(folder, "eval"), "--threads", 1, "--report", report]
    if error := cost.error or measure(QUANTCLI, "compare", model, output, *judged).error:
        return [error, *[""] * (len(_COLUMNS) - 1)]
    found = json.loads(report.read_text())
    return [
        f"{found['task']['kl']:.4f}",
        f"{found['candidate']['bytes'] / 1e6:.1f}",
        *(f"{1 / found['generation'][part]['ratio']:.2f}" for part in ("prefill", "decode")),
        f"{cost.seconds:.0f}",
        f"{cost.peak_mb * 2**20 / found['reference']['bytes']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("flags", nargs="+", help="for each run, calibrate's flags; put -- first")
    parser.add_argument("--output", type=Path, default=Path("out/language"), help="a folder")
    options = parser.parse_args()
    stem = options.output / options.folder.name
    rows = [
        [flags or "none", *_row(options.folder, flags, Path(f"{stem}-{index}"))]
        for index, flags in enumerate(options.flags)
    ]
    markdown = f"{machine()}\n\n{table(['Flags', *_COLUMNS], rows)}"
    save(stem, markdown, {"machine": machine(), "columns": ["Flags", *_COLUMNS], "rows": rows})
    print(markdown)


if __name__ == "__main__":
    main()
