"""Readers that turn the user's data into batches."""
