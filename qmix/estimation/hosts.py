"""What the processes of one fit tell each other.

Each gets every other's exact bits and adds them in one order, so all take the same steps.
"""

import io
import json

import jax
import numpy as np

from qmix.data.boxes import Boxes
from qmix.data.merge import join_rows
from qmix.estimation.predict import conform

_ARRAYS = ("lower", "upper", "width", "is_exact", "weights", "covariates")


def exchange(hosts: int, **arrays: np.ndarray | float) -> list[dict[str, np.ndarray]]:
    """Every process's arrays, of any shapes, in the order of the processes."""
    if hosts == 1:
        return [{name: np.asarray(value) for name, value in arrays.items()}]
    from jax.experimental.multihost_utils import process_allgather

    np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    message = np.frombuffer(buffer.getvalue(), np.uint8)
    try:
        sizes = process_allgather(np.uint32(len(message)))
        padding = (1 << int(sizes.max()).bit_length()) - len(message)  # few sizes to compile
        messages = process_allgather(np.pad(message, (0, padding)))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ConnectionError(
            f"Process {jax.process_index()} lost contact with another process of this fit, "
            "which has probably stopped. See that one's output."
        ) from error
    return [dict(np.load(io.BytesIO(m[:size].tobytes()))) for m, size in zip(messages, sizes)]


def _all_levels(seen: list[list | None], column: int) -> tuple | None:
    """A host need not have seen every level."""
    if all(labels is None for labels in seen):
        return None
    lists = [labels or [] for labels in seen]
    longest, every = max(lists, key=len), {label for labels in lists for label in labels}
    if all([label for label in longest if label in labels] == labels for labels in lists):
        return tuple(longest)
    if any(isinstance(label, str) for label in every) or any(s != sorted(s) for s in lists):
        raise ValueError(f"The processes disagree on the levels of column {column}: {lists}.")
    return tuple(sorted(every))


def join_pilots(pilot: Boxes, hosts: int) -> Boxes:
    """The pilots of all processes as one."""
    if hosts == 1:
        return pilot
    covariates = None if pilot.covariates is None else pilot.covariates.shape[1]
    layout = [pilot.names or pilot.dim, pilot.covariate_names or covariates, pilot.is_complex]
    header = json.dumps({"layout": [*layout, pilot.is_ordinal.tolist()], "levels": pilot.levels})
    arrays = {name: getattr(pilot, name) for name in _ARRAYS if getattr(pilot, name) is not None}
    parts = exchange(hosts, header=np.array(header), **arrays)
    headers = [json.loads(str(part.pop("header"))) for part in parts]
    layouts = [header["layout"] for header in headers]
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError(f"The processes were given different columns: {layouts}.")
    levels = tuple(
        _all_levels([header["levels"][j] for header in headers], j) for j in range(pilot.dim)
    )
    pilots = [
        pilot.replace(levels=tuple(h if h is None else tuple(h) for h in header["levels"]), **part)
        for header, part in zip(headers, parts)
    ]
    return join_rows([conform(part, None, None, levels) for part in pilots])
