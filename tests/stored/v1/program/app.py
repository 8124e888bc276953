import sys

import numpy as np
import onnxruntime as ort

session = ort.InferenceSession("model.onnx")
for seed in range(int(sys.argv[1]), int(sys.argv[2])):
    row = np.random.default_rng(seed).standard_normal((1, 64), np.float32)
    print(seed, session.run(None, {"x": row})[0].argmax())
