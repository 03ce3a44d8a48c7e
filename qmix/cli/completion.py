"""What `qmix complete` does."""

import json
import sys
from typing import Any

import numpy as np
from tqdm import tqdm

from qmix import storage
from qmix.cli import shared
from qmix.cli.options import Completing
from qmix.cli.rating_files import Rows, as_id, read_rows
from qmix.families.names import family_named, family_record
from qmix.loading import load
from qmix.models.ratings.data import check_ratings, level_codes
from qmix.models.ratings.fit import fit_ratings
from qmix.models.ratings.result import Completion
from qmix.models.ratings.start import level_values


def _fit(options: Completing) -> Completion:
    if options.file.suffix.lower() == ".json":
        for name in ("rank", "family", "fixed", "thresholds", "ridge", "levels"):
            if getattr(options, name) != getattr(Completing, name):
                raise ValueError(f"{options.file} is already fitted, so --{name} does not apply.")
        if not isinstance(saved := load(options.file), Completion):
            raise ValueError(f"{options.file} holds another kind of fit.")
        return saved
    family = family_named(options.family)
    rows, levels = read_rows(options.file, options), shared.split(options.levels)
    if levels and isinstance(rows.ratings, np.ndarray):
        levels = [shared.number(level, "--levels") for level in levels]
    data = check_ratings(*rows[:3], levels, options.duplicates, rows.place)
    del rows
    return fit_ratings(
        data,
        rank=options.rank,
        family=family,
        fixed=shared.held_values(options.fixed),
        thresholds=shared.thresholds_of(options.thresholds),
        ridge=options.ridge,
    )


def _test_scores(result: Completion, rows: Rows) -> dict[str, float]:
    level, levels = level_codes(rows.ratings, result.fitted.allowed, rows.place)
    rated = np.flatnonzero(level >= 0)
    if not len(rated):
        raise ValueError("The test file has no ratings.")
    truth, values = level[rated], level_values(levels)
    if result.fitted.allowed is None:
        error = result.predict(rows.users, rows.items)[rated] - values[truth]
        return {"rmse": float(np.sqrt(np.mean(error**2)))}
    shares = result.predict_proba(rows.users, rows.items)[rated]
    given = np.maximum(shares[np.arange(len(truth)), truth], np.finfo(float).tiny)
    return {
        "rmse": float(np.sqrt(np.mean((shares @ values - values[truth]) ** 2))),
        "accuracy": float(np.mean(shares.argmax(1) == truth)),
        "log_loss": float(-np.log(given).mean()),
    }


def _predictions(result: Completion, users: list, items: list) -> list[tuple[str, list]]:
    expected = result.predict(users, items).round(4).tolist()
    columns = [("user", users), ("item", items), ("prediction", expected)]
    if result.fitted.scale.points is None:
        shares = result.predict_proba(users, items).round(6).T.tolist()
        columns += [(f"p_{level}".removesuffix(".0"), p) for level, p in zip(result.levels, shares)]
    return columns


def _recommendations(result: Completion, options: Completing) -> tuple[list, list]:
    known = result.fitted.users.numbers
    chosen = [name if name in known else as_id(name) for name in shared.split(options.users) or ()]
    if strangers := [user for user in chosen if user not in known]:
        raise ValueError(f"User {strangers[0]!r} has no ratings.")
    users, items = [], []
    for user in tqdm(chosen or result.users, "recommending", leave=False, delay=2, disable=None):
        best = result.recommend(user, 10 if options.top is None else options.top)
        users += [user] * len(best)
        items += best
    return users, items


def _summary(result: Completion) -> dict[str, Any]:
    names = ("status", "converged", "notes", "steps", "trace", "rank", "levels", "thresholds")
    counts = {"users": result.users, "items": result.items, "ratings": result.fitted.rated}
    summary = {name: getattr(result, name) for name in names}
    summary |= {name: len(values) for name, values in counts.items()}
    return summary | {"noise": family_record(result.noise)}


def run(options: Completing) -> None:
    recommends = options.top is not None or bool(options.users)
    if recommends + bool(options.predict) + options.json > 1:
        raise ValueError("Give only one of --predict, --top and --json.")
    if options.top is not None and options.top < 1:
        raise ValueError(f"--top must be at least 1, not {options.top}.")
    shared.check_outputs([options.file, options.test, options.predict], [options.out])
    test = options.test and read_rows(options.test, options)
    wanted = options.predict and read_rows(options.predict, options, with_ratings=False)
    shared.cache_compilations()
    result = _fit(options)
    if options.out:
        result.save(options.out)
    scores = _test_scores(result, test) if test else {}
    if options.json:
        shared.warn(result)
        record = _summary(result) | ({"test": scores} if scores else {})
        print(json.dumps(storage.plain(record), default=str))
        return
    report = sys.stderr if wanted or recommends else sys.stdout
    pairs = wanted[:2] if wanted else _recommendations(result, options) if recommends else None
    print(result, file=report)
    if scores:
        print("\ntest:", *(f" {name} {value:.4f}" for name, value in scores.items()), file=report)
    if pairs:
        shared.write_csv(_predictions(result, *pairs), sys.stdout)
