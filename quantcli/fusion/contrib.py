"""What onnxruntime's own fused operators take, for the rules that make them and their undoing."""

# Each activation's parameters with their defaults, in the order of FusedConv's `activation_params`.
CONV_ACTIVATIONS: dict[str, dict[str, float]] = {
    "Relu": {},
    "Sigmoid": {},
    "Tanh": {},
    "LeakyRelu": {"alpha": 0.01},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Clip": {"min": -3.4028234e38, "max": 3.4028234e38},
}
GEMM_ACTIVATIONS = {name: p for name, p in CONV_ACTIVATIONS.items() if name != "Clip"} | {
    "Softplus": {},
    "Softsign": {},
    "Elu": {"alpha": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
    "Selu": {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
}
