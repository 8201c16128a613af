"""From a graph to a tape."""
