"""Trying settings and methods on the validation set."""
