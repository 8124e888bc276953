"""Load every variant of `--target web` with transformers.js in Chromium. No GPU is needed.

    python -m benchmarks.web [MODELS]

Each model is MODELS/NAME/{model.onnx,calib,eval}. It needs npm and chromium, and exits 1 if any
check fails. WebGPU runs on a software adapter, which shows the numbers but not the speed.
"""

import json
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import quantcli
from benchmarks.feeds import batches

CLIENT = "@huggingface/transformers@4.3.2"
_LEAST_DB, _EXACT_DB, _SECONDS, _ROWS = 10.0, 60.0, 300, 4
_ALONE = {"activations": "float"}
VARIANTS = [
    {},
    {"bits": _ALONE},
    {"bits": {"weights": 4, **_ALONE}},
    {"bits": {"weights": 4, **_ALONE}, "float_type": "float16"},
    {"float_type": "float16"},
]
_BROWSER = (
    *("chromium", "--headless", "--no-sandbox", "--disable-background-networking"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"),
)


class _Site(SimpleHTTPRequestHandler):
    answers: queue.Queue[dict[str, Any]] = queue.Queue()

    def do_POST(self) -> None:
        self.answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def _modules() -> Path:
    home = Path(sys.prefix, "transformers.js")
    if not (home / "node_modules").exists():
        flags = ["--silent", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", home]
        subprocess.run(["npm", "install", *flags, CLIENT], check=True)
    return home / "node_modules"


def _in_browser(root: Path, job: dict[str, Any]) -> dict[str, Any]:
    """What the page in `root` answers."""
    (root / "job.json").write_text(json.dumps(job))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Site, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = f"http://127.0.0.1:{server.server_port}/web.html"
        command = [*_BROWSER, f"--user-data-dir={root / 'profile'}", page]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                return _Site.answers.get(timeout=_SECONDS)
            except queue.Empty:
                return {"error": f"no answer in {_SECONDS} s"}
            finally:
                browser.terminate()
                server.shutdown()


def _decibels(want: np.ndarray, answer: dict[str, Any]) -> float:
    noise = np.square(np.array(answer["values"], float) - want).sum()
    return float(10 * np.log10(np.square(want).sum() / max(noise, 1e-30)))


def _outcome(answer: dict[str, Any], in_float: dict[str, Any], on_cpu: np.ndarray) -> str:
    """Beside the float model on the same device, so that the runtime's own faults do not count."""
    if "skipped" in answer:
        return f"not run, since {answer['skipped']}"
    if error := answer.get("error") or in_float.get("error"):
        return f"FAILED: {error}"
    db = _decibels(np.array(in_float["values"], float), answer)
    outcome = f"{'run' if db > _LEAST_DB else 'FAILED'}, {db:.1f} dB from float"
    if (own := _decibels(on_cpu, in_float)) < _EXACT_DB:
        outcome += f"; but there the float model itself is at {own:.1f} dB"
    return outcome


def check(folder: Path, root: Path) -> int:
    """All variants go into one folder, as a site would have them. Returns the failures."""
    calib = next(folder.glob("calib*"))
    (source := root / "source").mkdir()
    shutil.copy(folder / "model.onnx", source)
    (source / "config.json").write_text('{"model_type": "custom"}')
    (root / "modules").symlink_to(_modules())
    shutil.copy(Path(__file__).with_suffix(".html"), root)

    session = ort.InferenceSession(source / "model.onnx")
    first = next(batches(folder / "eval", (x.name for x in session.get_inputs())))
    feeds = {name: x[:_ROWS] for name, x in first.items()}
    want, failures = session.run(None, feeds)[0].ravel().astype(float), 0
    job = {
        "output": session.get_outputs()[0].name,
        "feeds": {
            name: {"type": x.dtype.name, "values": x.ravel().tolist(), "shape": x.shape}
            for name, x in feeds.items()
        },
    }
    in_float = {}
    for settings in VARIANTS:
        # The gate replaces the floor, since the question is whether the client runs the model.
        settings = settings | {"target": "web", "gates": {"min_sqnr_db": 0}}
        client = quantcli.calibrate(source, calib, root / "site", **settings).report.client
        if client.device not in in_float:
            shutil.copy(source / "model.onnx", root / "site" / "onnx")
            plain = job | {"dtype": "fp32", "device": client.device}
            in_float[client.device] = _in_browser(root, plain)
        answer = _in_browser(root, job | client.model_dump())
        outcome = _outcome(answer, in_float[client.device], want)
        failures += outcome.startswith("FAILED")
        print(f"{folder.name}, {client.dtype} on {client.device}: {outcome}", flush=True)
    return failures


def main(models: str = "sample_models") -> int:
    if missing := [name for name in ("npm", "chromium") if not shutil.which(name)]:
        sys.exit(f"The check for the web needs {' and '.join(missing)}.")
    failures = 0
    for folder in sorted(path.parent for path in Path(models).glob("*/eval*")):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
            failures += check(folder, Path(root))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
