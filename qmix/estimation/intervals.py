"""Wald intervals, made on a scale where the parameter's range is the whole line."""

import numpy as np
from scipy import special

from qmix.families.parameters import Values
from qmix.families.shape import Shape


def confidence_intervals(
    estimates: Values, errors: Values, shapes: dict[str, Shape], level: float
) -> Values:
    """Lower and upper limits along a new last axis."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, as in 0.95, not {level}.")
    quantiles = special.ndtri((1 + level) / 2) * np.array([-1, 1])

    def limits(name: str, value: np.ndarray, reach: np.ndarray) -> np.ndarray:
        domain = shapes[name].domain if name in shapes else "real"
        if name == "correlation":
            return np.tanh(np.arctanh(np.clip(value, -1, 1)) + reach / (1 - value**2))
        if domain == "probability":
            return special.expit(special.logit(value) + reach / (value * (1 - value)))
        is_variance = name == "scatter" and np.eye(len(value), dtype=bool)[..., None]
        return np.where(
            (domain == "positive") | is_variance, value * np.exp(reach / value), value + reach
        )

    intervals = {}
    for name, error in errors.items():
        if np.iscomplexobj(estimates[name]):
            continue  # an interval is for a real number
        value, reach = estimates[name][..., None], error[..., None] * quantiles
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            intervals[name] = np.where(reach == 0, value, limits(name, value, reach))
    return intervals
