"""Loading, editing and saving ONNX graphs."""
