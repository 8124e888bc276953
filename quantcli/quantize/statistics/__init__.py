"""What is observed of the float model, and how it is gathered and kept."""
