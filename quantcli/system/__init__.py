"""Errors, files, threads and progress: what any program needs."""
