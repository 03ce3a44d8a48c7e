"""Twenty million rows at dim 10, from disk: passes, time and peak memory.

    python benchmarks/stream.py [ROWS]

At 2 bits the distinct rows fit in memory. At 4 bits they do not, and every pass reads the file.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from common import QUARTILES, autoregressive, describe_machine, distance, laws, peak_gib, timed
from pyarrow import parquet

import qmix

QUANTIZERS = {"2": QUARTILES, "4": qmix.Quantizer.uniform(4, -3, 3)}
LAW = laws(autoregressive(10))["gaussian"]


def write(path, quantizer, rows):
    rng, root = np.random.default_rng(0), np.linalg.cholesky(LAW.scatter)
    names = [f"x{j}" for j in range(10)]
    with parquet.ParquetWriter(path, pa.schema([(name, pa.uint8()) for name in names])) as file:
        for at in range(0, rows, 500_000):
            x = root @ rng.standard_normal((10, min(500_000, rows - at)))
            file.write_table(pa.table(list(quantizer(x).astype(np.uint8)), names))


def measure(path, bits):
    stream, reads = qmix.Stream(path, QUANTIZERS[bits]), []
    read = stream.slabs
    stream.slabs = lambda: reads.append(1) or read()
    seconds, fit = timed(qmix.fit, qmix.Gaussian, stream)
    off = distance(vars(LAW), fit.model, fit.stderr)
    print(
        f"{bits} bits: {fit.status} in {seconds:.0f} s, {len(reads)} pass(es) over the file, peak "
        f"{peak_gib():.2f} GiB; integration error {fit.integration_error:.3f}; "
        f"{off:.2f} standard errors from the truth"
    )


if __name__ == "__main__":
    if len(sys.argv) > 2:
        measure(*sys.argv[1:])
    else:
        describe_machine()
        with tempfile.TemporaryDirectory() as folder:
            for bits, quantizer in QUANTIZERS.items():
                path = Path(folder, "codes.parquet")
                write(path, quantizer, int(sys.argv[1]) if len(sys.argv) > 1 else 20_000_000)
                subprocess.run([sys.executable, __file__, path, bits], check=True)
