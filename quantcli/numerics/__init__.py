"""Quantization arithmetic and streamed statistics. Nothing here touches a file or a graph."""
