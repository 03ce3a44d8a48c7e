"""One process of a fit on a mesh: worker.py CODES DEVICES [RANK PORT].

With two processes it fits twice, and the second process dies during the second fit.
"""

import json
import os
import sys

import jax
import numpy as np

import qmix
from qmix.estimation.sample import Sample

path, devices, *team = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(devices))
codes = np.load(path)
if team:
    rank, address = int(team[0]), f"127.0.0.1:{team[1]}"
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=60,
        shutdown_timeout_seconds=5,
    )
    codes = np.split(codes, [9_000])[rank]
mesh = jax.make_mesh((jax.device_count(),), ("rows",))
data = qmix.Quantizer.uniform(6, -4, 4).boxes(codes)
print(json.dumps(qmix.fit(qmix.Gaussian, data, mesh=mesh).to_dict()), flush=True)
if team:
    if jax.process_index() == 1:
        Sample.read = lambda *_: os._exit(1)
    qmix.fit(qmix.Gaussian, data, mesh=mesh)
