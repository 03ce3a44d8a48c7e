"""1,000 problems of dim 4, 1,000 rows and 2 bits, on one core: a batch, a loop, and R's mvtnorm.

python benchmarks/batch.py
"""

import jax
import numpy as np
from common import (
    QUARTILES,
    autoregressive,
    describe_machine,
    distance,
    laws,
    mvtnorm,
    timed,
    use_one_core,
)

import qmix

PROBLEMS, CHECKED, R_POINTS = 1000, 20, 31


def problems(seed, count=PROBLEMS):
    x = laws(autoregressive(4))["gaussian"].sample(jax.random.key(seed), count * 1000)
    return QUARTILES.boxes(QUARTILES(np.asarray(x, float).reshape(count, 1000, 4)))


def main():
    use_one_core()
    describe_machine()
    print(f"first batch: {timed(qmix.fit_batch, qmix.Gaussian, problems(0))[0]:.1f} s")
    data = problems(1)
    seconds, batch = timed(qmix.fit_batch, qmix.Gaussian, data)
    ours = seconds / PROBLEMS
    print(f"warm batch: {1e3 * ours:.2f} ms a problem, {batch.converged.sum()} converged")

    samples = [data.take(k) for k in range(CHECKED)]
    exact = [qmix.fit(qmix.Gaussian, sample, key=1) for sample in samples]
    loop = np.mean([timed(qmix.fit, qmix.Gaussian, sample)[0] for sample in samples])
    errors = [distance(vars(batch[k].model), fit.model, fit.stderr) for k, fit in enumerate(exact)]
    print(f"  distance to separate fits: mean {np.mean(errors):.3f}, largest {max(errors):.3f}")
    print(f"loop over fit: {1e3 * loop:.0f} ms a problem, {loop / ours:.0f} times the batch")
    for points in (13, R_POINTS):
        peers = [mvtnorm(sample, points) for sample in samples[:8]]
        if peers[0] is not None:
            errors = [distance(peer[1], fit.model, fit.stderr) for peer, fit in zip(peers, exact)]
            theirs = np.mean([peer[0] for peer in peers])
            print(
                f"mvtnorm, {points} points: {1e3 * theirs:.0f} ms a problem, "
                f"{theirs / ours:.0f} times the batch; mean distance {np.mean(errors):.3f}"
            )


if __name__ == "__main__":
    main()
