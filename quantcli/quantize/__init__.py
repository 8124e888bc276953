"""Post-training quantization. `pipeline.py` shows the order of its stages."""
