"""From a plan and statistics to every number in the quantized model."""
