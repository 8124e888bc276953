"""Scaling and shifting channels around a quantizer: what the methods that do so share."""
