"""`recover_sparse`: a sparse signal from quantized linear measurements."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qmix.data.boxes import Boxes, checked_data
from qmix.estimation.host import host_numerics
from qmix.estimation.progress import Progress
from qmix.families.base import AbstractFamily
from qmix.families.gaussian import Gaussian
from qmix.families.student import StudentT
from qmix.models.sparse.default import find_posterior, has_heavy_tails
from qmix.models.sparse.lasso import fit_lasso
from qmix.models.sparse.matrix import Matrix, TracedMatrix, as_pair, host_matrix
from qmix.models.sparse.problem import Problem, make_problem, noise_template
from qmix.models.sparse.result import MEANINGS, Finding, Recovery, explain
from qmix.special.arrays import Numbers, is_traced, namespace
from qmix.special.sums import full_precision

Reporter = Callable[[float], None]


def _checked_boxes(boxes: Any) -> Boxes:
    boxes = checked_data(boxes)
    if boxes.dim != 1 or boxes.is_ordinal.any() or boxes.covariates is not None:
        raise ValueError(
            "The measurements must be one column of real cells with known thresholds, and "
            "without covariates: the matrix holds those."
        )
    return boxes


def _cast(tree: Any, xp: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda a: xp.asarray(a, bool if a.dtype == bool else dtype), tree)


def _findings(conditions: dict[Finding, Any]) -> Numbers:
    xp = namespace(list(conditions.values()))
    return xp.int32(sum(xp.where(holds, bit.value, 0) for bit, holds in conditions.items()))


def _by_penalty(
    matrix: Matrix | TracedMatrix, problem: Problem, penalty: Numbers, report: Reporter | None
) -> dict[str, Any]:
    fit = fit_lasso(matrix, problem, penalty, report)
    signal, xp = matrix.expand(fit.x), namespace(fit.x)
    is_finite = xp.isfinite(fit.reading.objective) & (penalty > 0)
    conditions = {
        Finding.ONE_SIDED: problem.is_one_sided,
        Finding.NOT_FINITE: ~is_finite,
        Finding.NO_NOISE: fit.has_no_noise & problem.learns_scale,
        Finding.UNSETTLED: ~fit.converged & is_finite & ~problem.is_one_sided,
        Finding.UNIT_NOISE: problem.is_scale_free,
    }
    return {
        "signal": xp.where(is_finite, signal * problem.unit, np.nan),
        "inclusion": (signal != 0).astype(signal.dtype),
        "noise": problem.noise(fit.reading.point, matrix.mean @ signal, problem.unit),
        "findings": _findings(conditions),
        "steps": fit.steps,
        "trace": fit.trace,
    }


def _by_default(
    matrix: Matrix, problem: Problem, heavier: Callable[[], Problem] | None, report: Reporter
) -> dict[str, Any]:
    posterior, has_copies = find_posterior(matrix, problem, report)
    is_heavy = False
    if heavier and has_heavy_tails(problem, posterior):
        rival = find_posterior(matrix, other := heavier(), report)
        if is_heavy := rival[0].reading.objective > posterior.reading.objective:
            (posterior, has_copies), problem = rival, other
    signal = matrix.expand(posterior.mean)
    unit = 1 / (np.linalg.norm(signal) or 1) if problem.is_scale_free else problem.unit
    conditions = {
        Finding.UNSETTLED: not posterior.converged,
        Finding.UNIT_NORM: problem.is_scale_free,
        Finding.NEAR_COPIES: has_copies,
        Finding.HEAVY_TAILS: is_heavy,
    }
    return {
        "signal": signal * unit,
        "inclusion": matrix.expand(posterior.inclusion, 0),
        "noise": problem.noise(posterior.reading.point, matrix.mean @ signal, unit),
        "findings": _findings(conditions),
    }


def _traced(matrix: Any, boxes: Boxes, template: Any, held: set[str], penalty: Any) -> Recovery:
    if penalty is None:
        raise ValueError("Under jit or vmap, give penalty=number: the default runs on the host.")
    dtype = jnp.result_type(boxes.lower, getattr(matrix, "dtype", float))
    with full_precision():
        problem = make_problem(_cast(boxes, jnp, dtype), _cast(template, jnp, dtype), held)
        operator = TracedMatrix(matrix, problem.share, problem.has_intercept)
        fields = _by_penalty(operator, problem, penalty, None)
    return Recovery(**fields, penalty=penalty, **explain(fields["findings"]))


def _is_transformed(matrix: Any, boxes: Boxes, *others: Any) -> bool:
    """Under `jit` even a constant is traced. Under `vmap` a function may hide a traced array."""
    if is_traced(jax.device_put(0.0), boxes, others):
        return True
    if pair := as_pair(matrix):
        return is_traced(pair[1](np.ones(boxes.rows)))
    return not isinstance(matrix, list | tuple) and is_traced(matrix)


def _checked_penalty(penalty: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(penalty, str) and 0 < float(penalty) < math.inf:
            return float(penalty)
    raise ValueError(f"The penalty must be a positive, finite number or None, not {penalty!r}.")


def _unseen_note(matrix: Matrix) -> list[str]:
    unseen = np.setdiff1d(np.arange(len(matrix.mean)), matrix.live, assume_unique=True)
    listed = ", ".join(map(str, unseen[:10])) + f" and {len(unseen) - 10} more" * (len(unseen) > 10)
    return [f"Zero or constant columns say nothing, and their entries are 0: {listed}."] * bool(
        len(unseen)
    )


def recover_sparse(
    matrix: Any,
    boxes: Boxes,
    *,
    family: type[AbstractFamily] | AbstractFamily | None = None,
    penalty: ArrayLike | None = None,
    fixed: Mapping[str, ArrayLike] | None = None,
    intercept: bool = True,
    progress: bool | None = None,
) -> Recovery:
    """Recovers a sparse signal from the cells that hold `matrix @ signal + noise`.

    Args:
        matrix: Shape (rows, columns): an array, a sparse matrix of SciPy or JAX, a SciPy
            `LinearOperator`, or a pair of functions (x -> A x, y -> A' y).
        boxes: One cell for each row, as `Quantizer.boxes` gives them.
        family: The noise. A class is learned, and an instance is held but for the intercept. By
            default it is Gaussian; without a penalty, a t law if the tails are clearly heavy.
        penalty: By default the sparsity is learned, and the signal is the posterior mean. With a
            number it maximises log-likelihood - penalty |signal|_1, also under `jit` and `vmap`.
        fixed: Parameters of a family's class to hold, as in {"df": 4}.
        intercept: Whether to fit the noise's `loc`. If not, it is 0 or as given.
        progress: Whether to show a bar. By default, on a terminal after two seconds.
    """
    boxes = _checked_boxes(boxes)
    template, held = noise_template(Gaussian if family is None else family, fixed, intercept)
    if _is_transformed(matrix, boxes, template, penalty):
        return _traced(matrix, boxes, template, held, penalty)

    penalty = None if penalty is None else _checked_penalty(penalty)
    boxes = _cast(boxes, np, float)
    if not (boxes.weights * ~boxes.is_missing[:, 0]).any():
        raise ValueError("Every measurement is missing, or has weight zero.")
    problem = make_problem(boxes, _cast(template, np, float), held)
    if problem.is_one_sided:
        raise ValueError(MEANINGS[Finding.ONE_SIDED][1])

    def heavier() -> Problem:
        return make_problem(boxes, *noise_template(StudentT, fixed, intercept))

    trace: list[float] = []
    label = "left-out log-likelihood" if penalty is None else "objective"
    with host_numerics(boxes.rows), contextlib.closing(Progress(progress, trace, label)) as bar:

        def report(objective: float) -> None:
            trace.append(objective)
            bar(1.0)

        dtype = np.float32 if penalty is None else np.float64
        operator = host_matrix(matrix, problem.share, problem.has_intercept, dtype)
        if penalty is None:
            may_change = family is None and problem.learns_scale
            fields = _by_default(operator, problem, heavier if may_change else None, report)
        else:
            fields = _by_penalty(operator, problem, penalty, report)
    fields |= explain(fields["findings"]) | {"steps": len(trace), "trace": np.array(trace)}
    fields["notes"] += _unseen_note(operator)
    return Recovery(**fields, penalty=penalty).warned()
