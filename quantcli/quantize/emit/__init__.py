"""Writing a solution into the graph."""
