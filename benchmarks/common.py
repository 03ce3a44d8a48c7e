"""Data, clocks and peers that the benchmarks share."""

import json
import os
import platform
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import qmix

ROOT = Path(__file__).resolve().parents[1]
CASES = Path(os.environ.get("QMIX_CASES", ROOT.parent / "shared" / "cases"))
QUARTILES = qmix.Quantizer([-0.6745, 0.0, 0.6745])


def autoregressive(dim, rho=0.5):
    index = np.arange(dim)
    return rho ** np.abs(index[:, None] - index)


def laws(scatter):
    """One law of each family, by name, all with E z = 1 where the scale of z is free."""
    dim = len(scatter)
    base = {"loc": np.zeros(dim), "scatter": scatter}
    skewed = base | {"skew": 0.3 * np.cos(np.arange(dim))}

    def unit_mean(family, **shape):
        def build(scale):
            return family(**skewed, **shape, delta=scale**0.5, gamma=scale**-0.5)

        return build(1 / float(build(1.0).mixing().moment(1)))

    return {
        "gaussian": qmix.Gaussian(**base),
        "t": qmix.StudentT(**base, df=3.0),
        "skew-t": qmix.SkewT(**skewed, df=6.0),
        "hyperbolic": unit_mean(qmix.Hyperbolic),
        "nig": unit_mean(qmix.NormalInverseGaussian),
        "gh": unit_mean(qmix.GeneralizedHyperbolic, lam=-1.0),
    }


def simulate(law, quantizer, rows, seed):
    return quantizer.boxes(quantizer(law.sample(jax.random.key(seed), rows)))


def timed(function, *args, **options):
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


def distance(estimates, reference, errors):
    """The root mean square difference in standard errors, over the parameters in `estimates`."""
    scaled = []
    for name, value in estimates.items():
        error = np.asarray(getattr(errors, name))
        counted = (np.tril(error) if name == "scatter" else error) > 0
        scaled.append(np.asarray(value - getattr(reference, name))[counted] / error[counted])
    return float(np.sqrt(np.mean(np.concatenate(scaled) ** 2)))


def use_one_core():
    """Starts the script again on one core, before any thread pool is sized."""
    if hasattr(os, "sched_getaffinity") and len(cores := os.sched_getaffinity(0)) > 1:
        os.sched_setaffinity(0, {min(cores)})
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def peak_gib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


def describe_machine():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    device = jax.devices()[0].device_kind
    print(f"{platform.machine()}, {cores} core(s), {device}, JAX {jax.__version__}", flush=True)


def run_r(script, *arguments):
    """The JSON on the last line that an R script prints, or None without R."""
    if shutil.which("Rscript") is None:
        print(f"Skipped {script}: Rscript is not on the PATH.")
        return None
    command = ["Rscript", str(ROOT / "benchmarks" / "peers" / script), *map(str, arguments)]
    last = subprocess.check_output(command, text=True).splitlines()[-1]
    return json.loads(last[last.index("{") :])


def mvtnorm(data, points):
    """R's seconds, without starting it or reading the files, and its estimates. None without R."""
    with tempfile.TemporaryDirectory() as folder:
        for side in ("lower", "upper"):
            np.savetxt(Path(folder, f"{side}.csv"), getattr(data, side), delimiter=",")
        if run_r("mvtnorm_fit.R", folder, f"M={points}", "rowshift=1") is None:
            return None
        found = json.loads(Path(folder, "mvtnorm.json").read_text())
    return found["seconds"], {"loc": found["mean"], "scatter": found["covariance"]}
