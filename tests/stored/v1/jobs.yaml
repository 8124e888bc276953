version: 1
jobs:
  - {name: small, model: sample_models/lenet/model.onnx, data: sample_models/lenet/calib.npz, config: config.yaml}
  - {name: fused, model: sample_models/lenet/model.onnx, steps: fuse}
