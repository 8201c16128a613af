"""Sequential Monte Carlo for static parameters."""
