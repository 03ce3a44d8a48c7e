"""Setting up a fit whose rows may be on disk, or on other hosts."""

from typing import Any

from qmix.data.boxes import Boxes
from qmix.data.merge import merge_rows
from qmix.data.pilot import Scan, pilot_of, scan
from qmix.data.stream import Stream
from qmix.estimation.hosts import join_pilots
from qmix.estimation.predict import conform
from qmix.estimation.setup import Setup, as_float64, leave_out, set_up
from qmix.integrate.standard import check_dim


def own_rows(data: Boxes | Scan, setup: Setup, scale: float) -> Boxes | Scan:
    """This host's rows, changed as the pilot was when the fit was set up."""
    if isinstance(data, Scan):
        return data
    rows = conform(data, None, None, setup.data.levels)
    rows = merge_rows(leave_out(rows, setup.left_out)) if setup.left_out.any() else rows
    return rows.replace(weights=rows.weights * scale)


def set_up_anywhere(
    family: Any, data: Boxes | Stream, fixed: Any, structure: Any, hosts: int
) -> tuple[Setup, Boxes | Scan | None]:
    """The problem, and this host's rows if the problem holds only a pilot of them."""
    check_dim(data.dim)
    own = scan(data) if isinstance(data, Stream) else data
    if isinstance(own, Scan):
        pilot = own.pilot
    elif hosts == 1:
        return set_up(family, own, fixed, structure), None
    else:
        own = merge_rows(as_float64(own))
        pilot = pilot_of(own, hosts)
    return set_up(family, join_pilots(pilot, hosts), fixed, structure), own
