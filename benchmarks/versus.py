"""quantcli beside onnxruntime's quantizer and NNCF, each in its own process.

Each model is a folder NAME/{model.onnx,calib/,eval/}; each .npz file in those is one batch.
A lone calib.npz or eval.npz may stand for its folder.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.process import KEEP, QUANTCLI, ask, machine, measure, save, table

TOOLS = ("fused", "fast", "default", "ort-minmax", "nncf", "plain-weights")
RIVALS = {"fast": "ort-minmax", "default": "nncf"}
_COLUMNS = ("SQNR, dB", "Agreement", "Size", "Speed-up", "Seconds", "Peak MB")
Results = dict[str, dict[str, dict]]


def _data(folder: Path, part: str) -> Path:
    return folder / part if (folder / part).is_dir() else folder / f"{part}.npz"


def _command(tool: str, folder: Path, output: Path, peer_python: str, transformer: bool) -> list:
    if tool == "fused":
        return [QUANTCLI, "fuse", folder / "model.onnx", "-o", output]
    if tool in RIVALS:
        effort = ["--effort", "fast"] if tool == "fast" else []
        data = ["--data", _data(folder, "calib")]
        return [QUANTCLI, "calibrate", folder / "model.onnx", *data, "-o", output, KEEP, *effort]
    kind = ["--transformer"] if transformer else []
    return [peer_python, "-m", "benchmarks.peers", tool, folder, output, *kind]


def _one_model(folder: Path, options: argparse.Namespace) -> dict[str, dict]:
    transformer = ask("judge", "kind", folder)["transformer"]  # which also warms the file cache
    results = {"floor": asdict(measure(sys.executable, "-m", "benchmarks.floor", folder))}
    with tempfile.TemporaryDirectory() as scratch:
        written = {}
        for tool in options.tools:
            output = Path(scratch, f"{tool}.onnx")
            cost = measure(*_command(tool, folder, output, options.peer_python, transformer))
            outcome = cost.error or f"{cost.seconds:.1f} s, {cost.peak_mb:.0f} MB"
            print(f"{folder.name}, {tool}: {outcome}", file=sys.stderr)
            results[tool] = asdict(cost)
            if not cost.error:
                written[tool] = output
        scores = ask("judge", "score", folder, options.eval_batches, *written.values())
    for tool, score in zip(written, scores, strict=True):
        results[tool] |= score
    return results


def ratios(results: Results) -> dict[str, dict[str, float]]:
    """For each comparison, its value on each model where both sides finished."""
    found: dict[str, dict[str, float]] = {}
    for ours, theirs in RIVALS.items():
        pairs = [("seconds", "Time", theirs), ("peak_mb", "Memory", theirs)]
        pairs += [("speedup", "Inference speed", "ort-minmax"), ("seconds", "Time", "floor")]
        for key, title, other in pairs:
            by_model = {
                name: tools[ours][key] / tools[other][key]
                for name, tools in results.items()
                if all(side in tools and not tools[side]["error"] for side in (ours, other))
            }
            if by_model:
                mean = statistics.geometric_mean(by_model.values())
                found[f"{title}, {ours} / {other}"] = by_model | {"geometric mean": mean}
    return found


def markdown(results: Results) -> str:
    """The measurements, then the ratios."""
    forms = {
        "sqnr_db": ".1f",
        "agreement": ".4f",
        "size": ".3f",
        "speedup": ".2f",
        "seconds": ".1f",
        "peak_mb": ".0f",
    }
    rows, failures = [], []
    for name, tools in results.items():
        for tool, result in tools.items():
            cells = [
                format(result[key], form) if key in result else "" for key, form in forms.items()
            ]
            rows.append([name, tool, *(["failed", *[""] * 5] if result["error"] else cells)])
            failures += [f"{name}, {tool}: {result['error']}"] if result["error"] else []
    columns = [*results, "geometric mean"]
    compared = [
        [title, *(f"{values[name]:.2f}" if name in values else "" for name in columns)]
        for title, values in ratios(results).items()
    ]
    parts = [
        machine(),
        table(["Model", "Tool", *_COLUMNS], rows),
        table(["Ratio", *columns], compared),
    ]
    return "\n\n".join(parts + failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder of models")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these models alone")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has nncf")
    parser.add_argument("--eval-batches", type=int, default=0, help="judge on the first N only")
    parser.add_argument("--output", type=Path, default=Path("out/bench"), help="writes .md, .json")
    options = parser.parse_args()
    folders = [
        model.parent
        for model in sorted(options.models.glob("*/model.onnx"))
        if all(_data(model.parent, part).exists() for part in ("calib", "eval"))
        and model.parent.name in (options.only or [model.parent.name])
    ]
    if len(folders) < len(set(options.only or [""])):
        wanted = " ".join(options.only or ["NAME"])
        parser.error(f"{options.models} needs {wanted}/{{model.onnx,calib/*.npz,eval/*.npz}}")
    results: Results = {}
    for folder in folders:
        results[folder.name] = _one_model(folder, options)
        everything = {"machine": machine(), "models": results, "ratios": ratios(results)}
        save(options.output, markdown(results), everything)
    print(markdown(results))


if __name__ == "__main__":
    main()
