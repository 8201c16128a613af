"""NumPyro without XLA's YNNPACK fusions, under which a model with many rows runs out of memory."""

import os

os.environ["XLA_FLAGS"] += " --xla_cpu_experimental_ynn_fusion_type="

from tests.benchmarks.peers.with_numpyro import nuts

__all__ = ["nuts"]
