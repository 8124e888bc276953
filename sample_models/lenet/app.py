"""A small program to record: it prints the class of each picture in an .npz file.

python app.py eval.npz
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

session = ort.InferenceSession(Path(__file__).with_name("model.onnx"))
for number, picture in enumerate(np.load(sys.argv[1])["image"]):
    (logits,) = session.run(None, {"image": picture[None]})
    print(number, logits.argmax())
