"""NUTS on binned t data, beside the maximum likelihood fit."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

import qmix
from qmix.numpyro import Quantized, StudentT

QUANTIZER = qmix.Quantizer(np.arange(-6.0, 7))


def model(codes, counts):
    loc = numpyro.sample("loc", dist.Normal(0, 10))
    scatter = numpyro.sample("scatter", dist.LogNormal(0, 2))
    df = numpyro.sample("df", dist.LogNormal(2, 1))
    with numpyro.plate("bins", len(codes)), numpyro.handlers.scale(scale=counts):
        numpyro.sample("codes", Quantized(StudentT(loc, scatter, df=df), QUANTIZER), obs=codes)


def main():
    x = 0.3 + 1.2 * np.random.default_rng(0).standard_t(4, 50_000)
    codes, counts = np.unique(QUANTIZER(x), return_counts=True)
    kernel = NUTS(model, dense_mass=True, init_strategy=init_to_median)
    sampler = MCMC(kernel, num_warmup=300, num_samples=1000, progress_bar=False)
    sampler.run(jax.random.key(0), codes, counts)
    draws, result = sampler.get_samples(), qmix.fit(qmix.StudentT, QUANTIZER.boxes(codes, counts))
    for name, values in draws.items():
        estimate, error = (getattr(part, name).item() for part in (result.model, result.stderr))
        print(
            f"{name}: NUTS {values.mean():.4f} ± {values.std():.4f}",
            f"fit {estimate:.4f} ± {error:.4f}",
        )
    return draws, result


if __name__ == "__main__":
    main()
