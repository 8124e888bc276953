"""How far one model's outputs are from another's, and the gates on that."""
