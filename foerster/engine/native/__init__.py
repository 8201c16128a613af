"""The only code that touches numba's or LLVM's insides."""
