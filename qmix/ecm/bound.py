"""The Cramér-Rao bound: what a quantizer lets any unbiased estimator know."""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from qmix.data.boxes import Boxes
from qmix.data.quantizer import Quantizer
from qmix.ecm.constraints import (
    Fixed,
    Held,
    check_fits_form,
    free_scales,
    parse_fixed,
    pin_scales,
    rescale_mixing,
    scale_is_redundant,
)
from qmix.ecm.shapes import ShapeChart
from qmix.ecm.structure import AbstractStructure, Form, Structured, form_of
from qmix.families.base import AbstractFamily
from qmix.families.parameters import Values, values_of, with_values
from qmix.families.shape import shapes_of
from qmix.integrate.rows import as_key, make_plan
from qmix.integrate.standard import cast
from qmix.special.arrays import is_traced
from qmix.special.sums import full_precision

_MOST_CELLS = 2**15
_DRAWS = 2**14
_WORK = 2**21
_MAX_PARAMETERS = 1000


@jax.tree_util.register_pytree_node_class
class ByName(dict[str, Any]):
    """Arrays by parameter name, also as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple, values: tuple) -> "ByName":
        return cls(zip(names, values))


class Bound(NamedTuple):
    """The least `variance` of each parameter, by the model's field names and `correlation`.

    It is 0 for a held parameter, and infinite for one that the cells cannot tell.
    """

    variance: ByName

    @property
    def stderr(self) -> ByName:
        """The square roots, to set beside a fit's `stderr`."""

        def root(variance: Any) -> Any:
            return (variance > 0) * (variance + (variance == 0)) ** 0.5  # with a finite gradient

        return jax.tree.map(root, self.variance)


def _cells(model: AbstractFamily, quantizer: Quantizer, key: PRNGKeyArray) -> tuple[Boxes, bool]:
    """All cells if they are few, and otherwise a sample of them."""
    thresholds, dim = quantizer.thresholds, model.dim
    levels = thresholds.shape[-1] + 1
    if thresholds.ndim == 3:
        index = np.arange(max(_DRAWS, len(thresholds)) // len(thresholds) * len(thresholds))
        quantizer = Quantizer(thresholds[index % len(thresholds)])
    elif levels**dim <= _MOST_CELLS:
        codes = jnp.asarray(np.indices((levels,) * dim).reshape(dim, -1).T)
        highest = (thresholds < np.inf).sum(-1)  # padding with inf leaves cells that are empty
        return quantizer.boxes(jnp.minimum(codes, highest), (codes <= highest).all(1)), True
    draws = len(quantizer.thresholds) if thresholds.ndim == 3 else _DRAWS
    return quantizer.boxes(quantizer(lax.stop_gradient(model).sample(key, draws))), False


@dataclasses.dataclass(frozen=True)
class _Layout:
    held: Held
    shapes: ShapeChart
    form: Form | None


def _coordinates(model: AbstractFamily, layout: _Layout) -> tuple[dict[str, Array], Any]:
    """Zeros for all that may move, in the columns' own units, and the values that they lead to."""
    values, held, dim = values_of(model), layout.held, model.dim
    scale, dtype = jnp.sqrt(jnp.diagonal(model.scatter)), model.scatter.dtype
    i, j = np.tril_indices(dim)
    form = layout.form
    structured = form and Structured.near(form, model.scatter, np.diagonal(held["scatter"]))
    sizes = {name: dim for name in ("loc", "skew") if name in values}
    sizes["scatter"] = len(layout.form.floor) if layout.form else len(i)
    sizes["shape"] = len(layout.shapes.free)
    center = model.mixing().center

    def decode(moves: dict[str, Array]) -> Values:
        if structured:
            change = (
                structured.scatter_at(structured.parameters + moves["scatter"]) - structured.scatter
            )
        else:
            change = (
                jnp.zeros((dim, dim), dtype).at[i, j].set(moves["scatter"]) * scale * scale[:, None]
            )
            change = change + jnp.tril(change, -1).T
        changes = {name: moves[name] * scale for name in ("loc", "skew") if name in values}
        moved = {n: values[n] + c * ~held[n] for n, c in (changes | {"scatter": change}).items()}
        coordinates = jnp.asarray(layout.shapes.encode(values), dtype) + moves["shape"]
        return moved | layout.shapes.decode(coordinates, model, center)

    return {name: jnp.zeros(size, dtype) for name, size in sizes.items()}, decode


def _inverse(information: Float[Array, "size size"]) -> tuple[Array, Array]:
    """A generalised inverse, and as columns the directions without information."""
    diagonal = lax.stop_gradient(jnp.diagonal(information))
    eps = jnp.finfo(information.dtype).eps
    size = jnp.sqrt(jnp.maximum(diagonal, eps**0.5 * diagonal.max()))
    unit = information / size / size[:, None]
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(unit))
    null = vectors * (values < max(10 * eps, 1e-10) * len(unit))
    inverse = jnp.linalg.inv(unit + null @ null.T) - null @ null.T
    null = null / size[:, None]
    return inverse / size / size[:, None], null / jnp.maximum(jnp.linalg.norm(null, axis=0), eps)


@eqx.filter_jit
def _variances(
    model: AbstractFamily,
    quantizer: Quantizer,
    key: PRNGKeyArray,
    layout: _Layout,
    points: int | None,
) -> ByName:
    cells, is_whole = _cells(model, quantizer, key)
    affordable: int = min(max(_WORK // cells.lower.size, 32), 4096)
    plan = make_plan(model, cells, key=key, points=points or affordable)
    pinned, pivot = free_scales(values_of(model), layout.held, cells, layout.form)
    zeros, decode = _coordinates(model, layout)
    origin, unravel = ravel_pytree(zeros)
    variances = jnp.diagonal(model.scatter)

    def conventional(moves: Array) -> Values:
        """With E z and the scales that no data can tell kept as they are in the model."""
        values = decode(unravel(moves))
        if layout.shapes.anchor:
            ratio = model.mixing().moment(1) / with_values(model, values).mixing().moment(1)
            values = rescale_mixing(values, layout.shapes.shapes, ratio)
        return pin_scales(values, pinned, pivot, (), variances)

    def log_masses(moves: Array) -> tuple[Array, Array]:
        value = with_values(model, conventional(moves)).log_mass(cells, plan)
        return value, value

    def reported(moves: Array) -> Values:
        values = conventional(moves)
        return values | {"correlation": with_values(model, values).correlation}

    scores, log_mass = jax.jacfwd(log_masses, has_aux=True)(origin)
    # A sampled cell weighs 1, but that weight moves with the thresholds as its probability does.
    weights = cells.weights * jnp.exp(
        log_mass if is_whole else log_mass - lax.stop_gradient(log_mass)
    )
    weights = weights / weights.sum()
    with full_precision():
        # Simulated scores do not sum to exactly 0, which would pass for information.
        scores = scores - weights @ scores if is_whole else scores
        inverse, null = _inverse((scores.T * weights) @ scores)

        def variance(slopes: Array) -> Array:
            size = jnp.linalg.norm(lax.stop_gradient(slopes), axis=-1)
            is_lost = jnp.linalg.norm(lax.stop_gradient(slopes @ null), axis=-1) > 0.01 * size
            return jnp.where(is_lost, jnp.inf, (slopes @ inverse * slopes).sum(-1))

        slopes = jax.jacfwd(reported)(origin)
        slopes["correlation"] *= ~np.eye(model.dim, dtype=bool)[..., None]
        return ByName({name: variance(slope) for name, slope in slopes.items()})


def cramer_rao(
    model: AbstractFamily,
    quantizer: Quantizer,
    rows: float,
    *,
    fixed: Fixed = (),
    structure: AbstractStructure | None = None,
    circular: bool = False,
    key: PRNGKeyArray | None = None,
    points: int | None = None,
) -> Bound:
    """The Cramér-Rao bound for `rows` draws from `model`, seen through `quantizer`.

    It is differentiable in the thresholds and the model. Up to 32,768 cells are summed in full;
    past that, or with dither, 16,384 are drawn. A scale that one threshold cannot tell is held.

    Args:
        fixed: The parameters that the estimator knows: names, or masks as for `solve`.
        structure: What it knows of the scatter.
        circular: Whether it knows that the columns are the parts of circular complex ones.
        key, points: For the integrals. Points default to between 32 and 4096, more for few cells.
    """
    if not isinstance(model, AbstractFamily) or model.loc.ndim != 1:
        raise ValueError("model must be a family with its values, such as qmix.Gaussian(loc=...).")
    if not isinstance(quantizer, Quantizer):
        raise ValueError("quantizer must be a qmix.Quantizer.")
    if not is_traced(rows) and not 0 < rows < math.inf:
        raise ValueError(f"rows must be a positive number, not {rows}.")
    if model.dim * (model.dim + 5) // 2 > _MAX_PARAMETERS and structure is None:
        raise ValueError(f"The bound is for up to {_MAX_PARAMETERS} parameters. Give a structure.")
    values = values_of(model)
    held, form = parse_fixed(fixed, values), form_of(structure, model.dim, circular)
    check_fits_form(held, form)
    redundant = scale_is_redundant(held, shapes_of(model))
    layout = _Layout(held, ShapeChart.of(type(model), held, redundant), form)

    # Under jit even a sum of constants is traced.
    is_eager = not is_traced(model, quantizer, rows, key, jnp.zeros(()) + 0)
    with jax.enable_x64(True) if is_eager else contextlib.nullcontext():
        dtype = np.float64 if is_eager else jnp.result_type(model.scatter, quantizer.thresholds)
        # The thresholds are measured from the location, which may be far from 0.
        thresholds = quantizer.thresholds - model.loc[:, None]
        centered = with_values(model, {"loc": model.loc - model.loc})
        centered, quantizer = cast(
            (centered, eqx.tree_at(lambda q: q.thresholds, quantizer, thresholds)), dtype
        )
        variances = _variances(centered, quantizer, as_key(key), layout, points)
    return Bound(jax.tree.map(lambda v: (np.asarray(v) if is_eager else v) / rows, variances))
