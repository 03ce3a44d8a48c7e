"""Climbing at each penalty in turn, and keeping the fit with the best modified BIC."""

import dataclasses
import math

import numpy as np

from qmix.estimation.progress import Progress
from qmix.models.robust.climb import Climb, climb
from qmix.models.robust.mixture import as_law, merge_twins, penalty_per_entry
from qmix.models.robust.rescue import rescued
from qmix.models.robust.step import Problem, State

_RESCUES = 3
_HOPELESS = 10
"""The search ends when the BIC has fallen by the price of this many components."""


@dataclasses.dataclass
class Search:
    problem: Problem
    count: int
    """Of the observed entries."""
    tolerance: float
    max_steps: int
    progress: Progress
    steps: int = 0
    scores: dict[float, float] = dataclasses.field(default_factory=dict)

    def _climb(self, state: State, penalty: float) -> Climb:
        problem = self.problem._replace(penalty=np.float64(penalty))
        run = climb(state, problem, self.tolerance * self.count, self.max_steps, self.progress)
        self.steps += run.steps
        return run

    def _freed(self, run: Climb, penalty: float) -> Climb:
        values = np.where(self.problem.is_seen, self.problem.values, np.nan)
        for _ in range(_RESCUES):
            state = rescued(run.state, values, as_law(run.state.mixture, self.problem.shapes))
            if state is None or (other := self._climb(state, penalty)).trace[-1] <= run.trace[-1]:
                break
            run = other
        return run

    def _merged(self, run: Climb, penalty: float) -> Climb:
        """A small penalty is slow to part with one of two equal components."""
        while mixture := merge_twins(run.state.mixture, np.asarray(self.problem.shapes)):
            run = run.then(self._climb(run.state._replace(mixture=mixture), penalty))
        return run

    def best(self, state: State, penalties: list[float]) -> tuple[Climb, float]:
        """Each climb goes on from the last, so the penalties must rise."""
        runs, price = {}, math.log(self.count)
        for penalty in penalties:
            run = self._climb(state, penalty)
            # Without the correction, refitting would only feed a spurious sharp component.
            if not runs and run.converged and state.left.covariance is not None:
                run = self._freed(run, penalty)
            runs[penalty] = run = self._merged(run, penalty) if len(penalties) > 1 else run
            state, components = run.state, run.components[-1]
            likelihood = run.trace[-1] + self.count * penalty_per_entry(state.mixture, penalty)
            self.scores[penalty] = score = float(likelihood - components * price)
            if components == 1 or score < max(self.scores.values()) - _HOPELESS * price:
                break
        chosen = max(self.scores, key=self.scores.__getitem__)
        return runs[chosen], chosen
