"""Which tensors, weights and tables are quantized, and why the others are not."""
