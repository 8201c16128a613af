"""Densities that the user writes in any Python, or in numba."""
