"""How far one model is from another, and the gates on that."""
