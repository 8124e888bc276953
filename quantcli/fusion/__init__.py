"""Exact rewrites of a float graph."""
