"""The virtual machine that runs tapes. It knows no graph."""
