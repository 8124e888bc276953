"""Finding embedding tables, and storing them as codes that are decoded after each lookup."""
