"""Node counts, agreement and speed-up of `quantcli fuse`, on folders of model.onnx and calib/."""

import argparse
import sys
from pathlib import Path

import quantcli
from benchmarks.process import machine, table

COLUMNS = ["Model", "Nodes", "Fused", "Opset", "SQNR, dB", "Speed-up"]
COLUMNS += ["With runtime operators", "SQNR, dB", "Speed-up"]


def row(folder: Path, samples: int) -> list[object]:
    cells: list[object] = [folder.name]
    for own in (False, True):
        report = quantcli.fuse(
            folder / "model.onnx",
            None,
            data=folder / "calib",
            dry_run=True,
            max_samples=samples,
            threads=1,
            fusion={"runtime_operators": own},
        ).report
        fusion = report.fusion
        if fusion.check.status != "equal":
            sys.exit(f"{folder.name}: {fusion.check.detail}")
        counts = [fusion.nodes_after]
        if not own:
            counts = [
                fusion.nodes_before,
                *counts,
                f"{fusion.opset_before} to {fusion.opset_after}",
            ]
        sqnr = min(output.sqnr_db for output in report.drift.outputs)
        cells += [*counts, f"{sqnr:.0f}", f"{1 / report.latency.ratio:.2f}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--samples", type=int, default=4)
    options = parser.parse_args()
    rows = [row(folder, options.samples) for folder in options.folders]
    print(machine(), table(COLUMNS, rows), sep="\n\n")


if __name__ == "__main__":
    main()
