"""What `recover_sparse` returns."""

import dataclasses
import enum
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Int

from qmix.estimation.outcome import Outcome
from qmix.estimation.tables import Grid, Report
from qmix.families.base import field_names
from qmix.families.names import family_from_record, family_record, name_of
from qmix.special.arrays import Numbers, is_traced

_PRINTED_ENTRIES = 15


class Finding(enum.IntEnum):
    """Bits of `Recovery.findings`, so that a status can leave compiled code."""

    ONE_SIDED = 1
    NOT_FINITE = 2
    NO_NOISE = 4
    UNSETTLED = 8
    UNIT_NORM = 16
    UNIT_NOISE = 32
    NEAR_COPIES = 64
    HEAVY_TAILS = 128


_NO_NORM = "Every cell ends at the same threshold, so the data leave the norm undetermined. "
MEANINGS: dict[Finding, tuple[str | None, str]] = {
    Finding.ONE_SIDED: (
        "not_identified",
        "The measurements are all of one sign, or all share one value, which the intercept "
        "explains with no signal. Move the thresholds, or pass intercept=False if there is none.",
    ),
    Finding.NOT_FINITE: (
        "not_identified",
        "The objective is not finite. Check the matrix, the cells and the penalty, which must be "
        "positive: a call outside jit names the entry at fault.",
    ),
    Finding.NO_NOISE: (
        "boundary",
        "The signal explains every cell, so the noise shrank to its limit. Raise the penalty, "
        "or give the noise.",
    ),
    Finding.UNSETTLED: ("max_steps", "The signal was still moving at the last step."),
    Finding.UNIT_NORM: (None, _NO_NORM + "The signal is scaled to norm 1, and the noise with it."),
    Finding.UNIT_NOISE: (None, _NO_NORM + "The noise keeps its first scale and shape."),
    Finding.NEAR_COPIES: (
        None,
        "Some columns that carry the signal nearly copy others, and they could not be "
        "weighed against each other. An entry may be misplaced: compare with penalty=number.",
    ),
    Finding.HEAVY_TAILS: (None, "The noise has heavy tails, so it is fitted by a t law."),
}


def explain(findings: Any) -> dict[str, Any]:
    """The status and the notes. A batch has an array of statuses, and every note that applies."""
    is_array = isinstance(findings, np.ndarray | np.integer | jax.Array)
    if is_traced(findings) or not is_array or findings.dtype.kind != "i":
        return {"status": "traced", "notes": []}
    found = {finding: np.asarray(findings) & finding.value > 0 for finding in MEANINGS}
    grave = [finding for finding, (status, _) in MEANINGS.items() if status]
    status = np.select([found[f] for f in grave], [str(MEANINGS[f][0]) for f in grave], "converged")
    return {
        "status": status if status.ndim else str(status),
        "notes": [note for finding, (_, note) in MEANINGS.items() if found[finding].any()],
    }


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Recovery(Outcome):
    """A recovered signal. It is a pytree, so a function under `jit` or `vmap` may return it.

    Attributes:
        signal: The posterior mean, or with a penalty the L1 fit. Shape (columns,).
        inclusion: The probability that each entry is not zero; 0 or 1 for the L1 fit.
        noise: The noise's family. Its `loc` is the intercept.
        penalty: As given.
        findings: The status and notes as the bits of an integer.
    """

    kind: ClassVar[str] = "recovery"
    _leaves: ClassVar = ("signal", "inclusion", "noise", "penalty", "findings", "steps", "trace")

    signal: Numbers
    inclusion: Numbers
    noise: Any
    penalty: Numbers | None
    findings: Numbers

    @property
    def support(self) -> Int[np.ndarray, " nonzeros"]:
        """The indices of the entries that are more likely than not to be nonzero."""
        if is_traced(self.inclusion) or self.inclusion.ndim > 1:
            raise ValueError("Under jit or vmap the support has no one size. Use inclusion > 0.5.")
        return np.flatnonzero(np.asarray(self.inclusion) > 0.5)

    @property
    def intercept(self) -> Numbers:
        return self.noise.loc[..., 0]

    @property
    def converged(self) -> Any:
        grave = sum(finding.value for finding, (status, _) in MEANINGS.items() if status)
        is_fine = self.findings & grave == 0
        return is_fine if is_traced(is_fine) or np.ndim(is_fine) else bool(is_fine)

    def tree_flatten(self) -> tuple[list, None]:
        return [getattr(self, name) for name in self._leaves], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> Self:
        fields = dict(zip(cls._leaves, leaves))
        return cls(**fields, **explain(fields["findings"]))

    def report(self) -> Report:
        if not isinstance(self.status, str) or self.status == "traced":
            return [f"Sparse recoveries, with signal of shape {np.shape(self.signal)}"]
        signal, support = np.asarray(self.signal), self.support
        method = "posterior mean" if self.penalty is None else f"L1 penalty {self.penalty:.4g}"
        noise = ", ".join(
            f"{name} {getattr(self.noise, name).item():.4g}" for name in field_names(self.noise)
        )
        lines = [
            *self.status_lines(),
            f"Sparse recovery ({method}): {len(support)} of {len(signal)} entries in the support",
            f"Noise: {name_of(type(self.noise))}, {noise}",
            *(self.notes if self.converged else []),
        ]
        shown = support[np.argsort(-np.abs(signal[support]))][:_PRINTED_ENTRIES]
        rows = [[str(j), f"{signal[j]:.4g}", f"{self.inclusion[j]:.3f}"] for j in shown]
        parts: Report = ["\n".join(lines), Grid(["entry", "value", "inclusion"], rows)]
        more = len(support) - len(shown)
        return parts[: 1 + bool(rows)] + [f"... and {more} smaller"] * (more > 0)

    def to_record(self) -> dict[str, Any]:
        if np.ndim(self.signal) > 1:
            raise ValueError("Save one recovery at a time: jax.tree.map(lambda a: a[0], batch).")
        plain = {name: getattr(self, name) for name in ("signal", "inclusion", "penalty")}
        return plain | {"findings": self.findings, "noise": family_record(self.noise)}

    @classmethod
    def from_record(cls, record: dict[str, Any], family: Any, **shared: Any) -> Self:
        return cls(
            signal=np.array(record["signal"], float),
            inclusion=np.array(record["inclusion"], float),
            noise=family_from_record(record["noise"], family),
            penalty=record["penalty"],
            findings=np.int32(record["findings"]),
            **shared,
        )
