"""The allocator, which gives each region of each graph a scheme. Start at `allocator.py`."""
