"""The float rewrites that come before quantization, and their check."""
