"""Writes the files in format_1/, which must stay as they are. It needs release 0.3.0:

    PYTHONPATH=path/to/0.3.0:tests/storage python tests/loading/write_format_1.py

The uncompressed files there, and those in tests/inference, are from 0.1.0 and 0.2.0.
"""

import gzip
import tempfile
import warnings
from pathlib import Path

import numpy as np
import saved_models as m

import foerster as fo

FOLDER = Path(__file__).with_name("format_1")


def keep(name, result):
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder, "file.nc"))
        with open(FOLDER / f"{name}.nc.gz", "xb") as file:
            file.write(gzip.compress(path.read_bytes(), mtime=0))


def main():
    assert fo.__version__ == "0.3.0" and not Path(fo.__file__).with_name("storage").exists()
    expected = {}
    for name, (model, pushed, from_fit) in m.STREAMS.items():
        start = fo.infer(m.bound(model), fo.NUTS(draws=100), seed=1) if from_fit else None
        live = fo.stream(m.bound(model), fo.ParticleFilter(400), seed=3, start=start)
        live.push(**m.rows(model, 6, 6 + pushed))
        keep(name, live)
        if name in ("trending", "lagged"):
            keep(f"{name}_posterior", live.posterior())
        expected[f"{name} history"] = live.history.to_numpy(float)
        expected[f"{name} now"] = live.posterior().table[0, :20]
        live.push(**m.rows(model, 6 + pushed, 8 + pushed))
        expected[f"{name} next"] = live.history.to_numpy(float)[-2:]
    np.savez_compressed(FOLDER / "expected.npz", **expected)
    live = fo.stream(m.labelled(**m.labelled_rows(0, 4)), fo.SMC(particles=100), seed=1)
    live.push(**m.labelled_rows(4, 8))
    keep("labelled", live)
    keep("lost", fo.stream(m.walk([*m.Y, 80]), fo.ParticleFilter(400), seed=1))
    for name in m.ROUNDED:
        keep(name, fo.infer(m.rounded(name), fo.NUTS(draws=4, chains=1), seed=1))
    keep("between_loops", fo.stream(m.between_loops(m.Y[:14]), fo.ParticleFilter(400), seed=1))
    keep("smc", fo.infer(m.bound(m.reverting), fo.SMC(particles=100), seed=1))
    keep("metropolis", fo.infer(m.bound(m.reverting), fo.Metropolis(draws=10, chains=2), seed=1))
    keep("inexact", fo.infer(m.inexact_data(), fo.NUTS(draws=10, chains=1), seed=1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
