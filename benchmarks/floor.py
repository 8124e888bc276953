"""The least that any calibration can cost: one float pass over the data.

python -m benchmarks.floor FOLDER
"""

import sys
from pathlib import Path

import onnxruntime as ort

from benchmarks.feeds import batches

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    session = ort.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    for feeds in batches(folder / "calib", [value.name for value in session.get_inputs()]):
        session.run(None, feeds)
