"""Memory and speed of compressed embedding tables. Linux only; run it on a quiet machine.

python benchmarks/embedding.py [lookups] [head] [large]

lookups  a 1,000,000 x 64 table: the loaded model's memory, and the lookups' speed-up
head     a tied 50,000-row head: its speed-up
large    converting a 3 GB table: peak memory. Needs 5 GB in the temporary folder.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper

Feeds = dict[str, np.ndarray]
MB = 1e6


def write_model(folder: Path, rows: int, width: int, tied: bool = False) -> Path:
    """A lookup, and optionally a head, on a Gaussian table in external data."""
    rng = np.random.default_rng(0)
    with (folder / "table.bin").open("wb") as file:
        for start in range(0, rows, 50_000):
            count = min(50_000, rows - start)
            (0.05 * rng.standard_normal((count, width), np.float32)).tofile(file)
    table = TensorProto(name="table", data_type=TensorProto.FLOAT, dims=[rows, width])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    nodes = [helper.make_node("Gather", ["table", "ids"], ["rows" if tied else "out"])]
    if tied:
        nodes.append(helper.make_node("Transpose", ["table"], ["head"]))
        nodes.append(helper.make_node("MatMul", ["rows", "head"], ["out"]))
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["n"])
    out = helper.make_tensor_value_info("out", TensorProto.FLOAT, ["n", rows if tied else width])
    graph = helper.make_graph(nodes, "table", [ids], [out], [table])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path := folder / f"float{rows}x{width}.onnx")
    return path


def status_bytes(key: str, pid: int | str = "self") -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith(key)), 0)


def convert(source: Path, *flags: str) -> tuple[Path, float, int]:
    """Run the command; return its output, its seconds and its peak anonymous memory."""
    output = source.with_name(f"{source.stem}_{abs(hash(flags))}.onnx")
    program = [sys.executable, "-c", "from quantcli.cli.main import main; main()"]
    started, peak = time.monotonic(), 0
    with subprocess.Popen([*program, "quant-embedding", source, "-o", output, "-q", *flags]) as job:
        while job.poll() is None:
            peak = max(peak, status_bytes("RssAnon", job.pid))
            time.sleep(0.005)
    if job.returncode:
        raise SystemExit(job.returncode)
    return output, time.monotonic() - started, peak


def session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _resident(warm_up: Path, path: Path, rows: int) -> int:
    session(warm_up).run(None, {"ids": np.arange(8)})  # the runtime's own start is not the model's
    before = status_bytes("VmRSS")
    loaded = session(path)
    for start in range(0, rows, 1000):
        loaded.run(None, {"ids": np.arange(start, start + 1000)})
    return status_bytes("VmRSS") - before


def resident(warm_up: Path, path: Path, rows: int) -> int:
    """What a fresh process grows by, mapped pages included, once every row has been read."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_resident, (warm_up, path, rows))


def speed_up(
    reference: ort.InferenceSession,
    candidate: ort.InferenceSession,
    draw: Callable[[], list[Feeds]],
) -> float:
    """The median of paired thread times, each side on ids that it has not just seen."""
    ratios = []
    for _ in range(16):
        seconds = []
        for model in (reference, candidate):
            feeds, started = draw(), time.thread_time()
            for feed in feeds:
                model.run(None, feed)
            seconds.append(time.thread_time() - started)
        ratios.append(seconds[0] / seconds[1])
    return float(np.median(ratios[1:]))


def random_ids(rows: int, count: int, runs: int) -> Callable[[], list[Feeds]]:
    rng = np.random.default_rng(1)
    return lambda: [{"ids": rng.integers(rows, size=count)} for _ in range(runs)]


def lookups(folder: Path) -> None:
    rows, counts = 1_000_000, (1, 128, 1024, 4096)
    warm_up = convert(write_model(folder, 1000, 64))[0]
    source = write_model(folder, rows, 64)
    whole, reference = resident(warm_up, source, rows), session(source)
    for start in range(0, rows, 10_000):  # page faults are not lookup time
        reference.run(None, {"ids": np.arange(start, start + 10_000)})
    print(f"{rows:,} x 64, {whole / MB:.0f} MB in float. Speed-ups for {counts} ids:")
    for bits in ("8", "4"):
        path = convert(source, "--bits", bits)[0]
        memory, candidate = resident(warm_up, path, rows), session(path)
        ratios = [speed_up(reference, candidate, random_ids(rows, n, 50)) for n in counts]
        speeds = " ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"  {bits} bits: memory {memory / whole:.3f} of float, speed-ups {speeds}")


def head(folder: Path) -> None:
    rows, counts = 50_000, (1, 16, 128)
    print(f"Tied head of {rows:,} rows. Speed-ups for {counts} tokens:")
    for width in (64, 192, 768):
        source = write_model(folder, rows, width, tied=True)
        (config := folder / "integer.yaml").write_text("decode_at_load: false")
        reference, candidate = session(source), session(convert(source, "-c", str(config))[0])
        ratios = [speed_up(reference, candidate, random_ids(rows, n, 1)) for n in counts]
        print(f"  width {width}: " + " ".join(f"{ratio:.2f}" for ratio in ratios))


def large(folder: Path) -> None:
    rows = 12_000_000
    source = write_model(folder, rows, 64)
    np.savez(data := folder / "ids.npz", ids=np.random.default_rng(1).integers(rows, size=4096))
    print(f"{rows:,} x 64, {rows * 256 / MB:.0f} MB in float:")
    for flags in ((), ("--effort", "fast", "--data", str(data))):
        _, seconds, peak = convert(source, *flags)
        name = " ".join(flags[:3]) or "defaults"
        print(f"  {name}: {seconds:.0f} s, peak anonymous memory {peak / MB:.0f} MB")


def main() -> None:
    parts = {"lookups": lookups, "head": head, "large": large}
    if not set(sys.argv[1:]) <= set(parts):
        raise SystemExit(__doc__)
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
