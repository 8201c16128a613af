"""Markov chains: NUTS and Metropolis."""
