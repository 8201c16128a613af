"""Mathematics and random numbers that give the same bits on every CPU."""
