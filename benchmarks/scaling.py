"""How time and memory grow with the samples, the nodes and the size of a model."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from benchmarks.process import KEEP, QUANTCLI, Cost, ask, machine, measure, save, table

OBSERVERS = ("auto", "abs_max", "min_max", "avg", "percentile", "entropy", "mse", "pact")
FAST = "calibrate --effort fast"


def _run(command: str, folder: Path) -> Cost:
    name, *flags = command.split()
    with tempfile.TemporaryDirectory() as scratch:
        files = [folder / "model.onnx", "--data", folder / "calib", "-o", f"{scratch}/out.onnx"]
        cost = measure(QUANTCLI, name, *files, KEEP, *flags)
    outcome = cost.error or f"{cost.seconds:.1f} s, {cost.peak_mb:.0f} MB"
    print(f"{folder.name}, {command}: {outcome}", file=sys.stderr)
    return cost


def _tenfold(kind: str, count: int, commands: list[str], scratch: Path) -> tuple[str, dict]:
    folders = {size: scratch / f"{kind}{size}" for size in (count, 10 * count)}
    for size, folder in folders.items():
        ask("synthetic", kind, size, folder)
    costs = {
        command: [_run(command, folder) for folder in folders.values()] for command in commands
    }

    def cells(few: Cost, many: Cost) -> Iterator[str]:
        if few.error or many.error:
            yield from (few.error or many.error or "", "", "", "")
            return
        yield from (f"{few.seconds:.1f}, {many.seconds:.1f}", f"{many.seconds / few.seconds:.2f}")
        yield from (f"{few.peak_mb:.0f}, {many.peak_mb:.0f}", f"{many.peak_mb / few.peak_mb:.2f}")

    columns = [f"{count:,} and {10 * count:,} {kind}", "Seconds", "Ratio", "Peak MB", "Ratio"]
    text = table(columns, ([f"`{command}`", *cells(*pair)] for command, pair in costs.items()))
    records = {command: list(map(asdict, pair)) for command, pair in costs.items()}
    return text, {"counts": list(folders), "commands": records}


def samples(options: argparse.Namespace, scratch: Path) -> tuple[str, dict]:
    commands = [f"{FAST} --observer {name}" for name in OBSERVERS]
    return _tenfold("images", options.samples, [*commands, "calibrate"], scratch)


def nodes(options: argparse.Namespace, scratch: Path) -> tuple[str, dict]:
    return _tenfold("nodes", options.nodes, ["fuse", FAST, f"{FAST} --tune --min-sqnr 80"], scratch)


def large(options: argparse.Namespace, scratch: Path) -> tuple[str, dict]:
    size = ask("synthetic", "large", options.megabytes, scratch / "large")
    commands = ("fuse", "quant-embedding", FAST, "calibrate")
    costs = {command: _run(command, scratch / "large") for command in commands}
    rows = [
        [
            f"`{command}`",
            cost.error or f"{cost.seconds:.1f}",
            f"{cost.peak_mb:.0f}",
            f"{cost.peak_mb / size:.2f}",
            "" if cost.private_mb is None else f"{cost.private_mb:.0f}",
        ]
        for command, cost in costs.items()
    ]
    columns = [f"A model of {size:,.0f} MB", "Seconds", "Peak MB", "Peak / size", "Not mapped, MB"]
    records = {command: asdict(cost) for command, cost in costs.items()}
    return table(columns, rows), {"model_mb": size, "commands": records}


PARTS = {"samples": samples, "nodes": nodes, "large": large}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--samples", type=int, default=64, help="the smaller number of samples")
    parser.add_argument("--nodes", type=int, default=500, help="the smaller number of nodes")
    parser.add_argument("--megabytes", type=int, default=2200, help="the large model's size")
    parser.add_argument(
        "--output", type=Path, default=Path("out/scaling"), help="writes .md, .json"
    )
    options = parser.parse_args()
    texts, results = [machine()], {"machine": machine()}
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            text, results[name] = PARTS[name](options, Path(scratch))
        texts.append(text)
        save(options.output, "\n\n".join(texts), results)
    print("\n\n".join(texts))


if __name__ == "__main__":
    main()
