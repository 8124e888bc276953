"""`--float16`: converting what is not quantized, as far as the graph and its values allow."""
