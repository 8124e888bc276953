"""Judge quantized models with onnx and onnxruntime alone, so that no tool marks its own work.

python -m benchmarks.judge kind FOLDER
python -m benchmarks.judge score FOLDER MAX_BATCHES CANDIDATE.onnx...
"""

import json
import statistics
import sys
import time
from collections import Counter
from itertools import cycle, groupby, islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.feeds import batches

_FEWEST_RUNS, _TIMED_SECONDS = 11, 15.0


def is_transformer(path: Path) -> bool:
    """Whether the graph has attention, and more matrix products than convolutions."""
    graph = onnx.load(path, load_external_data=False).graph
    count = Counter(node.op_type for node in graph.node)
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    products = (node for node in graph.node if node.op_type == "MatMul")
    spelled_out = count["Softmax"] and any(constants.isdisjoint(node.input) for node in products)
    attention = spelled_out or any("Attention" in op_type for op_type in count)
    return bool(attention) and count["MatMul"] + count["Gemm"] > count["Conv"]


def _stored_bytes(path: Path) -> int:
    graph = onnx.load(path, load_external_data=False).graph
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    files = {path, *(path.parent / entry.value for entry in entries if entry.key == "location")}
    return sum(file.stat().st_size for file in files)


def _session(path: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _speedups(original: ort.InferenceSession, candidates: list, data: list) -> list[float]:
    """Medians over runs in turn, so that a change in the machine's load hits all alike."""

    def seconds(session: ort.InferenceSession, feeds: dict) -> float:
        start = time.thread_time()
        session.run(None, feeds)
        return time.thread_time() - start

    rounds, end = [], time.monotonic() + _TIMED_SECONDS
    for feeds in cycle(data):
        rounds.append([seconds(session, feeds) for session in (original, *candidates)])
        if len(rounds) > _FEWEST_RUNS and time.monotonic() > end:
            break
    return [
        statistics.median(times[0] / times[index] for times in rounds[1:])
        for index in range(1, 1 + len(candidates))
    ]


def _agreeing(want: np.ndarray, got: np.ndarray, feeds: dict) -> tuple[float, float]:
    """A part and a whole: of top-1 classes, of masks, of CTC's lines, or of embeddings' cosines."""
    if want.ndim == 4:
        return ((want > 0.5) & (got > 0.5)).sum(), ((want > 0.5) | (got > 0.5)).sum()
    if want.ndim != 3:
        return (want.argmax(-1) == got.argmax(-1)).sum(), len(want)
    if "attention_mask" in feeds:
        a, b = (np.einsum("bt,btd->bd", feeds["attention_mask"], x) for x in (want, got))
        return ((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))).sum(), len(want)
    a, b = ([[k for k, _ in groupby(row) if k] for row in x.argmax(-1)] for x in (want, got))
    return sum(x == y for x, y in zip(a, b, strict=True)), len(want)


def score(folder: Path, max_batches: int | None, candidates: list[Path]) -> list[dict]:
    """For each candidate: SQNR and agreement of the first output, size, and speed on one thread."""
    model = folder / "model.onnx"
    original = _session(model, threads=0)
    inputs = [value.name for value in original.get_inputs()]
    first = [original.get_outputs()[0].name]
    data = list(islice(batches(folder / "eval", inputs), max_batches))
    expected = [original.run(first, feeds)[0] for feeds in data]
    signal = sum(np.square(output, dtype=np.float64).sum() for output in expected)
    original = _session(model, threads=1)

    def one(path: Path) -> dict:
        candidate = _session(path, threads=0)
        noise, counts = 0.0, np.zeros(2)
        for feeds, want in zip(data, expected, strict=True):
            got = candidate.run(first, feeds)[0]
            noise += np.square(got.astype(np.float64) - want).sum()
            counts += _agreeing(want, got, feeds)
        if not np.isfinite(noise):
            raise ValueError("the output is not finite")
        return {
            "sqnr_db": float(10 * np.log10(signal / max(noise, 1e-30))),
            "agreement": float(counts[0] / max(counts[1], 1)),
            "size": _stored_bytes(path) / _stored_bytes(model),
        }

    scores = []
    for path in candidates:
        try:
            scores.append(one(path))
        except Exception as error:  # a model that does not run is a result too
            scores.append({"error": " ".join(str(error).split())[:300]})
    working = {path: x for path, x in zip(candidates, scores, strict=True) if "error" not in x}
    sessions = [_session(path, threads=1) for path in working]
    for found, speedup in zip(working.values(), _speedups(original, sessions, data), strict=True):
        found["speedup"] = speedup
    return scores


if __name__ == "__main__":
    action, folder = sys.argv[1], Path(sys.argv[2])
    if action == "kind":
        print(json.dumps({"transformer": is_transformer(folder / "model.onnx")}))
    else:
        print(json.dumps(score(folder, int(sys.argv[3]) or None, list(map(Path, sys.argv[4:])))))
