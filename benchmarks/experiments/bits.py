"""Bits: the mean squared error of the correlations of t(3) data, at dim 5 and 10,000 rows."""

import jax
import numpy as np
from common import timed

import qmix
from experiments import draw_lines, draws, panels, paper_laws, show, squared_errors
from qmix import baselines


def run(quick):
    dim, repeats, rows, depths = (2, 3, 1000, (1, 3)) if quick else (5, 8, 10_000, (1, 2, 3, 4, 6))
    law = paper_laws(dim, 0, df=3.0)["t"]
    law = law.shifted(-law.loc)  # the baselines need a zero mean
    x, reach = draws(law, repeats, rows), 4 * np.sqrt(np.diagonal(law.scatter))
    keys = jax.random.split(jax.random.key(1), repeats)

    def by_fit(family, quantizer, **fixed):
        data = quantizer.boxes(quantizer(x)) if quantizer else qmix.Boxes.exact(x)
        return lambda: qmix.fit_batch(family, data, fixed={"loc": 0.0} | fixed).model.scatter

    def by_levels(quantize):
        estimate = jax.jit(jax.vmap(lambda key, x: baselines.multi_bit(quantize(key, x))))
        return lambda: np.asarray(estimate(keys, x))

    errors, seconds = {}, {}
    for bits in depths:
        quantizer = qmix.Quantizer.uniform(bits, -reach, reach)
        # Signs at the centre say nothing of the tails. The dithered levels get as many cells as
        # the fits, and so must span all the data.
        shape, span = {"df": 3.0} if bits == 1 else {}, max(2**bits - 2, 1) / 2

        def dithered(key, x, span=span):
            return baselines.quantize_multi_bit(key, x, abs(x).max(0) / span)

        methods = {
            "t fit": by_fit(qmix.StudentT, quantizer, **shape),
            "Gaussian fit": by_fit(qmix.Gaussian, quantizer),
            "multi-bit": bits > 1 and by_levels(dithered),
            "parameter-free": bits == 2 and by_levels(baselines.quantize_parameter_free),
            "t fit, unquantized": by_fit(qmix.StudentT, None),
        }
        for name, method in methods.items():
            if method and not quick:
                method()  # compiles
            took, estimates = timed(method) if method else (np.nan, np.full((dim, dim), np.nan))
            errors.setdefault(name, []).append(squared_errors(estimates, law.correlation).mean())
            seconds.setdefault(name, []).append(took / repeats)

    figure, axes = panels(2)
    for panel, table, label in zip(axes, (errors, seconds), ("mean squared error", "seconds")):
        show([[name, *values] for name, values in table.items()], f"{label}; bits:", *depths)
        draw_lines(panel, depths, table, xlabel="bits", ylabel=label)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure
