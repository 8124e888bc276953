"""Many jobs, one verdict."""
