"""Families: the mean squared error of the correlations of GH data cut at 2, at dim 5."""

import numpy as np

import qmix
from experiments import (
    GH_SHAPE,
    draw_lines,
    draws,
    panels,
    paper_laws,
    regular_seeds,
    show,
    squared_errors,
)

ACCURACY = 0.3
"""It adds at most 9% to a squared error, and saves most of the time near a singular scatter."""


def known(name, law):
    """What the paper's reading holds. One bit leaves the skew meaningless without the scales."""
    variances = np.where(np.eye(law.dim), law.scatter, np.nan)
    skewed = {"skew": law.skew, "scatter": variances}
    return {
        "gaussian": {},
        "t": {"df": 5.0},
        "skew-t": skewed | {"df": 5.0},
        "gh": skewed | GH_SHAPE,
    }[name]


def errors(family, law, quantizer, repeats, rows, fixed):
    data = quantizer.boxes(quantizer(draws(law, repeats, rows, seed=rows)))
    fits = qmix.fit_batch(family, data, fixed=fixed, accuracy=ACCURACY)
    return squared_errors(fits.model.correlation, law.correlation).mean(), (~fits.converged).sum()


def bound(law, quantizer, fixed):
    masks = {name: ~np.isnan(value) for name, value in fixed.items()}
    variance = qmix.cramer_rao(law, quantizer, 1, fixed=masks).variance.correlation
    return variance[np.tril_indices(law.dim, -1)].mean()


def with_the_truth_held(laws, names, sizes, repeats):
    sign, table, troubled = qmix.Quantizer.sign(2.0), {}, []
    for name in names:
        for rows in sizes:
            count = repeats if name == "gh" and rows >= 1000 else 1
            found = [
                errors(type(each[name]), each["gh"], sign, count, rows, known(name, each["gh"]))
                for each in laws
            ]
            table.setdefault(name, []).append(np.mean([error for error, _ in found]))
            troubled.append(f"{sum(bad for _, bad in found)}/{count * len(laws)}")
    bounds = [bound(each["gh"], sign, known("gh", each["gh"])) for each in laws]
    table["Cramér-Rao bound"] = np.mean(bounds) / np.array(sizes)
    show([[name, *values] for name, values in table.items()], "shape and skew held; rows:", *sizes)
    print("not converged, in the table's order:", *troubled, end="\n\n")
    return table


def with_nothing_held(laws, names, rows):
    table = {}
    for bits in (1, 3):
        for name in names:
            found = []
            for each in laws:
                law = each["gh"]
                reach = 3 * np.sqrt(np.diagonal(law.covariance))
                quantizer = qmix.Quantizer.uniform(3, law.mean - reach, law.mean + reach)
                quantizer = qmix.Quantizer.sign(2.0) if bits == 1 else quantizer
                found.append(errors(type(each[name]), law, quantizer, 1, rows, None))
            values, troubled = zip(*found)
            # A skew t with df <= 4 has no correlation, which counts as the worst error.
            table.setdefault(name, []).extend(
                [np.median(np.nan_to_num(values, nan=1)), f"{sum(troubled)}/{len(laws)}"]
            )
    show(
        [[name, *values] for name, values in table.items()],
        "nothing held; median",
        "1 bit",
        "not converged",
        "3 bits",
        "not converged",
    )


def run(quick):
    names = ["gh", "gaussian"] if quick else ["gh", "gaussian", "t", "skew-t"]
    dim, count = (2, 1) if quick else (5, 5)
    laws = [paper_laws(dim, seed) for seed in regular_seeds(dim, count)]
    sizes = (1000,) if quick else (100, 1000, 10_000)
    table = with_the_truth_held(laws, names, sizes, 2 if quick else 16)
    with_nothing_held(laws[:3], names, sizes[-1])
    figure, (axes,) = panels(1)
    draw_lines(axes, sizes, table, xscale="log", xlabel="rows", ylabel="mean squared error")
    figure.legend(loc="outside right upper", frameon=False)
    return figure
