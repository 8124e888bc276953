"""Reading the quantizers of any tool's model."""
