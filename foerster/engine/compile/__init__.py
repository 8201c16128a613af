"""From a graph to a tape. `tape.py` is the entry, and lists the passes."""
