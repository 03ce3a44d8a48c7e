"""Full polychoric fits, warm on one core, beside the pairwise fits of R's psych and lavaan.

python benchmarks/surveys.py
"""

import numpy as np
from common import CASES, describe_machine, run_r, timed, use_one_core

import qmix


def main():
    use_one_core()
    describe_machine()
    for name in ("bfi_25", "bfi_agree"):
        path = CASES / "real" / name / "data.csv"
        if not path.exists():
            print(f"Skipped {name}: {path} is absent. Set QMIX_CASES.")
            continue
        data = qmix.read(path, ordinal=True)
        qmix.fit(qmix.Gaussian, data)
        seconds, fits = zip(*(timed(qmix.fit, qmix.Gaussian, data, key=key) for key in range(5)))
        errors = timed(getattr, fits[0], "stderr")[0]
        print(f"{name}: qmix {np.median(seconds):.2f} s, standard errors {errors:.1f} s more")
        print(f"  R, in seconds: {run_r('polychoric.R', path)}", flush=True)


if __name__ == "__main__":
    main()
