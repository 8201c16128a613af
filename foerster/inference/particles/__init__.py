"""Methods that move a weighted population."""
