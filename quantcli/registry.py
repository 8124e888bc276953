"""The targets, methods, tasks and drivers, by name.

An entry is imported when it is first needed, so that checking a config loads no runtime.
"""

from pkgutil import resolve_name
from typing import Any

TARGETS = {
    "ort-cpu": "targets.onnxruntime:ANY_CPU",
    "ort-vnni": "targets.onnxruntime:VNNI",
    "symmetric": "targets.symmetric:SYMMETRIC",
    "web": "targets.web:WEB",
    "qnn": "targets.qnn:QNN",
    "tensorrt": "targets.tensorrt:TENSORRT",
}
# In the order in which they are tried; each builds on those before it.
METHODS = {
    "equalisation": "quantize.methods.smoothquant:Equalisation",
    "channel_scales": "quantize.methods.awq:ChannelScales",
    "outliers": "quantize.methods.outliers:Outliers",
    "hadamard": "quantize.methods.hadamard:Hadamard",
    "pointwise": "quantize.methods.pointwise:Pointwise",
    "bias_correction": "quantize.methods.bias_correction:BiasCorrection",
    "rounding": "quantize.methods.gptq:Gptq",
    "sequential": "quantize.methods.sequential:Sequential",
}
# The first that a model states is taken, or else the first that recognises it.
TASKS = {
    "generation": "evaluate.tasks.generation:Generation",
    "detection": "evaluate.tasks.detection:Detection",
    "language-model": "evaluate.tasks.language:LanguageModel",
    "segmentation": "evaluate.tasks.segmentation:Segmentation",
    "ctc": "evaluate.tasks.ctc:Ctc",
    "speech": "evaluate.tasks.speech:Speech",
    "ranking": "evaluate.tasks.ranking:Ranking",
    "classification": "evaluate.tasks.classification:Classification",
    "embedding": "evaluate.tasks.embedding:Embedding",
    "none": "evaluate.tasks.task:Task",
}
# The first that recognises a model's graphs runs them.
DRIVERS = {
    "recorded": "model.recorded:Recorded",
    "generating": "model.generating:Generating",
    "stream": "model.stream:Stream",
    "plain": "model.driver:Driver",
}


def load(entry: str) -> Any:
    return resolve_name(f"quantcli.{entry}")


def task_named(name: str) -> Any:
    """A model's task, or that of a whole program, which no config can name."""
    return load({**TASKS, "program": "evaluate.lines:PrintedLines"}[name])
