import runpy
import subprocess
import sys

import numpy as np
import pytest

from tests.support import EXAMPLES, ROOT

pytestmark = pytest.mark.slow


def run(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]()


def test_a_likelihood_head_beats_midpoints():
    errors = run("train_network.py")
    assert errors["likelihood"] < errors["midpoints"] / 3


def test_learned_thresholds_are_the_known_optimum():
    np.testing.assert_allclose(run("learn_thresholds.py"), [-0.9816, 0, 0.9816], atol=2e-3)


def test_nuts_agrees_with_fit_within_monte_carlo_error():
    from numpyro.diagnostics import effective_sample_size

    draws, result = run("sample_posterior.py")
    for name, values in draws.items():
        values, error = np.asarray(values, float), getattr(result.stderr, name).item()
        noise = effective_sample_size(values[None]) ** -0.5
        assert noise < 0.07
        assert abs(values.mean() - getattr(result.model, name).item()) < 3 * noise * error
        assert values.std() == pytest.approx(error, rel=3 * noise)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.py")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_pictures(path):
    import jupytext
    from nbclient import execute

    notebook = execute(jupytext.read(path), cwd=str(path.parent), kernel_name="python3")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output["data"] for output in outputs if "data" in output]
    figures = [data for data in shown if "Figure size" in data["text/plain"]]
    assert figures and all("image/png" in data for data in figures)


@pytest.mark.parametrize(("script", "figures"), [("paper.py", 4), ("gpu.py", 0)])
def test_a_benchmark_s_quick_mode_runs(script, figures, tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / script, "--quick"]
    subprocess.run(command, check=True, cwd=tmp_path)
    assert len(list(tmp_path.glob("figures/*.png"))) == figures
