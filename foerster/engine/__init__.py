"""Tracing, gradients and the tape. Nothing here knows any statistics."""
