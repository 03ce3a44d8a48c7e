"""The noise of the ratings: scoring cells under it, and learning it."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from qmix.families.base import AbstractFamily, field_names
from qmix.families.parameters import check_known, values_of, with_values
from qmix.families.shape import shapes_of
from qmix.models.noise import Noise, expect, make_noise
from qmix.models.options import compiled
from qmix.models.ratings.blocks import CHUNK

Values = Float[np.ndarray, " cells"]

_NODES = 16
_NUDGE = 0.01
_DEEPEST = 4.0
"""How far the log of the noise's scale may fall, for ratings that have no noise."""
_PULL = 0.25
"""The precision of a weak prior that holds each coordinate near its start."""


class Cells(NamedTuple):
    """A value between `lower` and `upper` is m, known to a `variance`, plus noise times `scale`."""

    lower: Values
    upper: Values
    m: Values
    variance: Values
    scale: Values


class Scores(NamedTuple):
    """As in `Expectation`. `by_scale` is the derivative in the log of the noise's scale."""

    log_mass: Values
    slope: Values
    curvature: Values
    precision: Values
    by_upper: Values
    by_scale: Values


_make_noise = compiled(make_noise, static_argnames="nodes")


@compiled
def _score(noise: Noise, cells: Float[Array, "4 chunk"]) -> tuple[Array, ...]:
    lower, upper, variance, unit = cells
    lower, upper, variance = lower / unit, upper / unit, variance / unit / unit
    m = jnp.zeros_like(unit)
    log_mass, slope, curvature, precision, by_upper = expect(noise, lower, upper, m, variance)
    exact = lower == upper
    low, high = (jnp.where(jnp.isinf(bound), 0, bound) for bound in (lower, upper))
    by_scale = low * (slope + by_upper) - high * by_upper - variance * (slope**2 - curvature)
    log_mass -= jnp.where(exact, jnp.log(unit), 0)
    curvature, precision = curvature / unit / unit, precision / unit / unit
    return log_mass, slope / unit, curvature, precision, by_upper / unit, by_scale - exact


class Law:
    """A one-dimensional family, ready to score cells. Centring is done in float64."""

    def __init__(self, model: AbstractFamily):
        self.model = model
        self.loc, self.deviation = float(model.loc[0]), math.sqrt(model.scatter[0, 0])
        values = values_of(model) | {"loc": np.zeros(1), "scatter": np.ones((1, 1))}
        values["skew"] = values.get("skew", 0) / self.deviation
        single = {name: np.asarray(value, np.float32) for name, value in values.items()}
        with jax.enable_x64(False):
            self.noise = _make_noise(with_values(model, single), _NODES)

    def score(self, cells: Cells) -> Scores:
        count, center = len(cells.m), cells.m + np.float64(self.loc)
        columns = (cells.lower - center, cells.upper - center, cells.variance)
        table = np.ones((4, -(-count // CHUNK) * CHUNK), np.float32)
        for row, column in zip(table, (*columns, cells.scale * self.deviation)):
            row[:count] = column
        with jax.enable_x64(False):  # one program, whatever the caller's setting
            parts = [_score(self.noise, table[:, k : k + CHUNK]) for k in range(0, count, CHUNK)]
        return Scores(*(np.concatenate(column)[:count] for column in zip(*parts)))


def given_values(family: Any, fixed: Any) -> tuple[type[AbstractFamily], dict, set[str]]:
    """The family's class, the values that the user gave, and the names of those held."""
    is_instance = isinstance(family, AbstractFamily)
    kind = type(family) if is_instance else family
    if not (isinstance(kind, type) and issubclass(kind, AbstractFamily)):
        raise ValueError(f"family must be one such as qmix.StudentT, not {family!r}.")
    if is_instance and family.loc.shape != (1,):
        raise ValueError(f"The noise must have one dimension, not {family.dim}.")
    values, names = values_of(family) if is_instance else {}, field_names(kind)
    if fixed and not is_instance and not isinstance(fixed, Mapping):
        raise ValueError("With a family's class, fixed must give values, as in {'df': 3}.")
    held = set(names if fixed is True else [fixed] if isinstance(fixed, str) else fixed or ())
    check_known(held, dict.fromkeys(names))
    values |= fixed if isinstance(fixed, Mapping) else {}
    values = {name: np.asarray(value, float) for name, value in values.items()}
    make_model(kind, values, 0.0, 1.0)  # its constructor checks the values
    return kind, values, held


def make_model(kind: type[AbstractFamily], given: dict, loc: float, scatter: float) -> Any:
    starts = {name: shape.start for name, shape in shapes_of(kind).items()}
    values = {"loc": loc, "scatter": scatter, "skew": 0.0} | starts | given
    return kind(**{name: np.asarray(values[name], float) for name in field_names(kind)})


class LawLearner:
    """Scoring steps in the fields that are not held, with scores from finite differences."""

    def __init__(self, model: AbstractFamily, held: Collection[str], has_biases: bool):
        self.start, self.law, self.has_biases = model, Law(model), has_biases
        self.names = [name for name in field_names(model) if name not in held]
        self.unit, self.shapes = self.law.deviation, shapes_of(model)
        self.position = np.zeros(len(self.names))

    def _law_at(self, position: np.ndarray) -> Law:
        values = values_of(self.start)
        for name, move in zip(self.names, position):
            if shape := self.shapes.get(name):
                start = shape.unconstrain(np.clip(values[name], *shape.limits))
                values[name] = np.asarray(shape.constrain(np.clip(start + move, *shape.box)))
            elif name == "scatter":
                values[name] = values[name] * math.exp(2 * max(move, -_DEEPEST))
            else:
                values[name] = values[name] + move * self.unit
        return Law(with_values(self.start, values))

    def step(self, cells: Cells) -> None:
        if not self.names:
            return
        base = self.law.score(cells)
        analytic = {"loc": base.slope * self.unit}
        if not hasattr(self.start, "skew"):
            analytic["scatter"] = base.by_scale

        def by(name: str, nudge: np.ndarray) -> np.ndarray:
            if name in analytic:
                return analytic[name]
            above, below = (self._law_at(self.position + a).score(cells) for a in (nudge, -nudge))
            return (above.log_mass - below.log_mass) / (2 * _NUDGE)

        eye = np.eye(len(self.names))
        scores = np.array([by(name, _NUDGE * row) for name, row in zip(self.names, eye)], float)
        information = scores @ scores.T + _PULL * eye
        gradient = scores.sum(1) - _PULL * self.position
        # The biases have settled the level. loc moves only to make up for a change of skew.
        unwanted = gradient[0] * eye[0] / information[0, 0]
        unwanted *= self.has_biases and self.names[0] == "loc"
        step = np.linalg.solve(information + eye, gradient - information @ unwanted)
        step /= max(1, 2 * np.abs(step).max())
        slack = abs(gradient @ unwanted) + 1
        for share in (1, 0.3):
            trial = self._law_at(position := self.position + share * step)
            if (trial.score(cells).log_mass - base.log_mass).sum(dtype=float) > -slack:
                self.law, self.position = trial, position
                return
