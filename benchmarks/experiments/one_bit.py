"""One bit: the mean squared error of the correlations of Gaussian data against rows, at dim 5."""

import jax
import numpy as np

import qmix
from experiments import draw_lines, draws, panels, paper_laws, show, squared_errors
from qmix import baselines

THRESHOLD = 0.3


def closed_forms(deviation):
    """Each baseline on the data that it is made for, by how many bits an entry it takes."""
    mean = 0.5 * deviation

    def gaussian_dither(key, x):
        signs = baselines.quantize_gaussian_dither(key, x, mean, mean).signs
        return baselines.gaussian_dither(signs, mean, mean)

    return {
        "arcsine": (1, lambda _, x: baselines.arcsine(x > 0)),
        "Hermite law": (1, lambda _, x: baselines.hermite(x > THRESHOLD)),
        "Gaussian dither": (1, gaussian_dither),
        "uniform dither": (
            2,
            lambda key, x: baselines.uniform_dither(
                baselines.quantize_uniform_dither(key, x, 3 * deviation.max())
            ),
        ),
        "adaptive dither": (
            2,
            lambda key, x: baselines.adaptive_dither(baselines.quantize_adaptive_dither(key, x)),
        ),
        "parameter-free": (
            2,
            lambda key, x: baselines.parameter_free(baselines.quantize_parameter_free(key, x)),
        ),
    }


def apply(estimator, x):
    keys = jax.random.split(jax.random.key(1), len(x))
    return np.asarray(
        jax.jit(lambda *both: jax.lax.map(lambda pair: estimator(*pair), both))(keys, x)
    )


def run(quick):
    dim, repeats, sizes = (2, 3, (1000,)) if quick else (5, 20, (1000, 10_000, 100_000))
    law = paper_laws(dim, 0)["gaussian"]
    law, quantizer = law.shifted(-law.loc), qmix.Quantizer.sign()
    bound = qmix.cramer_rao(law, quantizer, 1, fixed="loc").variance.correlation
    errors = {}
    for rows in sizes:
        x = draws(law, repeats, rows)
        fits = qmix.fit_batch(qmix.Gaussian, quantizer.boxes(quantizer(x)), fixed={"loc": 0.0})
        estimates = {"qmix": fits.model.scatter}
        for name, (bits, estimator) in closed_forms(np.sqrt(np.diagonal(law.scatter))).items():
            estimates[name + ", two bits" * (bits == 2)] = apply(estimator, x)
        for name, found in estimates.items():
            errors.setdefault(name, []).append(squared_errors(found, law.correlation).mean())
    errors["Cramér-Rao bound"] = bound[np.tril_indices(dim, -1)].mean() / np.array(sizes)

    show([[name, *values] for name, values in errors.items()], "rows:", *sizes)
    figure, (axes,) = panels(1)
    draw_lines(axes, sizes, errors, xscale="log", xlabel="rows", ylabel="mean squared error")
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure
