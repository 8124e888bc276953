"""Finding and compressing embedding tables."""
