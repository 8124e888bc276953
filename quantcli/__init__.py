"""Make ONNX models small without making them worse."""

__version__ = "0.1.0"
