"""The config schema and its YAML loader."""
