"""What `fit_pmf` returns."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import sparse, special

from qmix.data.checks import column_label
from qmix.estimation.outcome import Criteria, Outcome
from qmix.estimation.tables import Grid, Report
from qmix.models.options import check_count, generator
from qmix.models.pmf import labels
from qmix.models.pmf.step import SMALLEST, Classes

Variable = int | str
Method = Literal["mean", "mode", "median", "mmse", "map"]
Unseen = Literal["error", "missing"]

MAX_MARGINAL_CELLS = 10_000_000
_PRINTED_LEVELS, _PRINTED_CLASSES = 60, 10


def count_parameters(sizes: Sequence[int], rank: int) -> int:
    return rank - 1 + rank * (sum(sizes) - len(sizes))


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, SMALLEST))


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LowRankPMF(Criteria, Outcome):
    """P(x) = sum_k weights[k] prod_n factors[n][x_n, k], with the largest class first.

    Methods take codes in any form that `fit_pmf` does. A variable is a position or a name.
    A label that is not among the levels is an error, or with `unseen="missing"` a gap.

    Attributes:
        log_likelihood: Summed over rows, without the smoothing term that `trace` includes.
        levels: For each variable, the labels of its factor's rows.
        names: The variables' names, if the data had them.
        rows: The total weight of the rows that hold an observation.
        bic_by_rank: The BIC of every rank that was tried.
        solutions, start_objectives, start_steps: Where each start ended, the best first.
    """

    kind: ClassVar[str] = "pmf"

    log_likelihood: float
    levels: labels.Levels
    names: tuple[str, ...] | None
    rows: float
    smoothing: float
    bic_by_rank: dict[int, float]
    solutions: list[Classes]
    start_objectives: Float[np.ndarray, " starts"]
    start_steps: np.ndarray

    @property
    def weights(self) -> Float[np.ndarray, " rank"]:
        return self.solutions[0].weights

    @property
    def factors(self) -> list[Float[np.ndarray, "levels rank"]]:
        """For each variable, the probabilities of its levels in each class."""
        return np.split(self.solutions[0].factors, self._offsets[1:-1])

    @property
    def rank(self) -> int:
        return len(self.weights)

    @property
    def parameter_count(self) -> int:
        return count_parameters([len(column) for column in self.levels], self.rank)

    @property
    def _offsets(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.levels)])

    def _position(self, variable: Variable) -> int:
        return labels.position(variable, self.names, len(self.levels))

    def _positions(self, variable: Variable | None) -> Sequence[int]:
        return range(len(self.levels)) if variable is None else [self._position(variable)]

    def _encode(self, codes: Any, unseen: Unseen) -> labels.Codes:
        if unseen not in ("error", "missing"):
            raise ValueError(f'unseen must be "error" or "missing", not {unseen!r}.')
        table = labels.read_labels(codes)
        if self.names and table.names:
            columns = dict(zip(table.names, table.columns))
            if absent := [name for name in self.names if name not in columns]:
                raise ValueError(
                    f"The column {absent[0]!r} is absent. If unknown, fill it with NaN."
                )
            table = table._replace(columns=[columns[name] for name in self.names], names=self.names)
        if len(table.columns) != len(self.levels):
            raise ValueError(f"Expected {len(self.levels)} columns, not {len(table.columns)}.")
        hint = ' Pass unseen="missing" to ignore it, or fit with levels= and smoothing=.'
        return labels.encode(table, self.levels, skip_unseen=unseen == "missing", hint=hint)

    def _log_joints(self, codes: labels.Codes, solutions: list[Classes]) -> list[np.ndarray]:
        row, column = np.nonzero(codes >= 0)
        entries = np.ones(len(row)), (row, codes[row, column] + self._offsets[column])
        one_hot = sparse.csr_array(entries, (len(codes), self._offsets[-1]))
        return [one_hot @ _log(factors) + _log(weights) for weights, factors in solutions]

    def log_prob(self, codes: Any, *, unseen: Unseen = "error") -> Float[np.ndarray, " rows"]:
        """The log-probability of each row's observed entries."""
        (log_joint,) = self._log_joints(self._encode(codes, unseen), self.solutions[:1])
        return np.logaddexp.reduce(log_joint, axis=1)

    def memberships(
        self, codes: Any, *, unseen: Unseen = "error"
    ) -> Float[np.ndarray, "rows rank"]:
        """The probability of each class, given a row's observed entries."""
        (log_joint,) = self._log_joints(self._encode(codes, unseen), self.solutions[:1])
        return special.softmax(log_joint, axis=1)

    def _conditionals(self, codes: labels.Codes, chosen: Sequence[int], average: bool) -> list:
        solutions, offsets = self.solutions if average else self.solutions[:1], self._offsets
        sums = [np.zeros((len(codes), len(self.levels[j]))) for j in chosen]
        for solution in solutions:
            (log_joint,) = self._log_joints(codes, [solution])
            given_all = special.softmax(log_joint, axis=1)
            for j, total in zip(chosen, sums):
                factor, seen = solution.factors[offsets[j] : offsets[j + 1]], codes[:, j] >= 0
                shares = given_all.copy()
                shares[seen] = special.softmax(log_joint[seen] - _log(factor)[codes[seen, j]], 1)
                total += shares @ factor.T / len(solutions)
        return sums

    def predict_proba(
        self,
        codes: Any,
        variable: Variable | None = None,
        *,
        average: bool = False,
        unseen: Unseen = "error",
    ) -> Any:
        """The law of a variable given the other entries of each row, shape (rows, levels).

        Without a variable, it is a list of these, one for each. `average` takes the mean over all
        the starts, which predicts better than the best start alone.
        """
        laws = self._conditionals(self._encode(codes, unseen), self._positions(variable), average)
        return laws if variable is None else laws[0]

    def _summary(self, law: np.ndarray, j: int, method: Method | None) -> np.ndarray:
        levels = self.levels[j]
        method = method or ("mean" if labels.is_numeric(levels) else "mode")
        if method in ("mode", "map"):
            return labels.decode(law.argmax(1), levels)
        if method == "median":
            order = np.argsort(levels) if labels.is_numeric(levels) else np.arange(len(levels))
            return labels.decode(order[(law[:, order].cumsum(1) >= 0.5).argmax(1)], levels)
        if method not in ("mean", "mmse"):
            raise ValueError(f'The method must be "mean", "mode" or "median", not {method!r}.')
        if any(isinstance(level, str) for level in levels):
            raise ValueError(
                f"The levels of {column_label(self.names, j)} are text: no mean exists."
            )
        return law @ np.array(levels, float)

    def predict(
        self,
        codes: Any,
        variable: Variable | None = None,
        *,
        method: Method | None = None,
        average: bool = False,
        unseen: Unseen = "error",
    ) -> np.ndarray:
        """Predicts every entry, or one variable, from the other entries of its row.

        The method is "mean" (or "mmse"), "mode" (or "map") or "median". By default it is the mean
        for numbers and the mode for other labels. `average` is as in `predict_proba`.
        """
        chosen = self._positions(variable)
        laws = self._conditionals(self._encode(codes, unseen), chosen, average)
        columns = [self._summary(law, j, method) for law, j in zip(laws, chosen)]
        return np.stack(columns, axis=1) if variable is None else columns[0]

    def marginal(self, *variables: Variable) -> np.ndarray:
        """The joint probabilities of some variables, with an axis for each."""
        chosen, factors = list(map(self._position, variables)), self.factors
        if not chosen or len(set(chosen)) < len(chosen):
            raise ValueError("Name at least one variable, and each only once.")
        if math.prod(len(factors[j]) for j in chosen) > MAX_MARGINAL_CELLS:
            raise ValueError(f"That table has over {MAX_MARGINAL_CELLS:,} cells: use log_prob.")
        return sum(
            math.prod(np.ix_(*(factors[j][:, k] for j in chosen)), start=weight)
            for k, weight in enumerate(self.weights)
        )  # pyright: ignore

    def sample(self, key: PRNGKeyArray | int, n: int) -> np.ndarray:
        """n complete rows of labels."""
        rng, factors = generator(key), self.factors
        sizes = rng.multinomial(check_count("number of rows", n), self.weights)
        rows, columns = rng.permutation(n), []
        for factor, levels in zip(factors, self.levels):
            drawn = [rng.choice(len(levels), size, p=law) for size, law in zip(sizes, factor.T)]
            columns.append(labels.decode(np.concatenate(drawn)[rows], levels))
        return np.stack(columns, axis=1)

    def _table(self) -> Grid:
        shown = slice(_PRINTED_CLASSES)
        names = self.names or range(len(self.levels))
        titles = [f"{name} = {x}" for name, levels in zip(names, self.levels) for x in levels]
        lines = zip(["weight", *titles[:_PRINTED_LEVELS]], np.vstack(self.solutions[0]))
        return Grid(
            ["", *(f"class {k}" for k in range(self.rank)[shown])],
            [[title, *(f"{value:.3f}" for value in values[shown])] for title, values in lines],
        )

    def report(self) -> Report:
        reached = np.sum(self.start_objectives > self.start_objectives[0] - 0.01)
        lines = [
            *self.status_lines(),
            f"Low-rank PMF of rank {self.rank}: {self.rows:,.10g} rows, "
            f"{len(self.levels)} variables",
            f"log-likelihood {self.log_likelihood:.4f}, BIC {self.bic:.2f}, "
            f"reached by {reached} of {len(self.solutions)} starts",
        ]
        parts: Report = ["\n".join(lines), self._table()]
        if self._offsets[-1] > _PRINTED_LEVELS or self.rank > _PRINTED_CLASSES:
            parts.append("The rest is in .weights and .factors.")
        if len(self.bic_by_rank) > 1:
            rows = [[str(rank), f"{bic:.2f}"] for rank, bic in self.bic_by_rank.items()]
            parts.append(Grid(["rank", "BIC"], rows))
        return parts + (self.notes if self.converged else [])

    def to_record(self) -> dict[str, Any]:
        return vars(self) | {"bic_by_rank": list(self.bic_by_rank.items())}

    @classmethod
    def from_record(cls, record: dict[str, Any], family: Any, **shared: Any) -> Self:
        return cls(
            levels=tuple(map(tuple, record["levels"])),
            names=record["names"] and tuple(record["names"]),
            bic_by_rank=dict(record["bic_by_rank"]),
            solutions=[Classes(*map(np.array, solution)) for solution in record["solutions"]],
            **{name: np.array(record[name]) for name in ("start_objectives", "start_steps")},
            **{name: record[name] for name in ("log_likelihood", "rows", "smoothing")},
            **shared,
        )
