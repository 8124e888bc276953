"""A model as a whole: its graphs, and the driver that runs them."""
