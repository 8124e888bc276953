"""A user's program: running it, recording its models' calls, and giving it other models."""
