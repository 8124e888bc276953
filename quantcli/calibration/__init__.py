"""Post-training quantization: plan, collect, solve, emit."""
