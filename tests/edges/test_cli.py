import csv
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import qmix
from qmix import storage
from qmix.cli.main import main
from tests.support import EXAMPLES


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["qmix", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_fit_prints_saves_and_draws(run, tmp_path):
    arguments = ("fit", EXAMPLES / "macdonell_1902.csv", "--family", "t", "--weights", "weight")
    code, out, _ = run(*arguments, "--out", "fit.json", "--plot", "fit.png")
    assert code == 0 and "log-likelihood -15586.52" in out and "loc[finger]" in out
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    record, saved = json.loads(run(*arguments, "--json")[1]), qmix.load("fit.json")
    assert record["model"]["df"] == saved.model.df and record["stderr"]["df"] == saved.stderr.df
    assert record["converged"] and record["bic"] == saved.bic


def test_codes_rounding_and_ordinal_flags(run, tmp_path):
    (tmp_path / "a.csv").write_text("a\n0\n1\n1\n2\n")

    def fitted(*options):
        return json.loads(run("fit", "--json", *options)[1])

    deviation = np.sqrt(fitted("a.csv", "--thresholds", "-1,1")["model"]["scatter"][0][0])
    assert deviation == pytest.approx(1 / 0.6744898)
    assert fitted("a.csv", "--rounded", "1", "--fixed", "scatter=2")["model"]["loc"] == [
        pytest.approx(1)
    ]
    for options in (("a.csv", "--ordinal"), ("--ordinal", "a.csv"), ("a.csv", "--ordinal", "A")):
        np.testing.assert_allclose(
            fitted(*options)["thresholds"], [[-0.6744898, 0.6744898]], rtol=1e-5
        )


def test_compare(run):
    arguments = ("--log", "--covariates", "schooling,region", "--families", "gaussian,t", "--json")
    table = json.loads(run("compare", EXAMPLES / "incomes.csv", *arguments)[1])
    assert [row["family"] for row in table] == ["t", "gaussian"]


def test_impute_keeps_the_table_and_writes_no_formula(run, tmp_path):
    (tmp_path / "a.csv").write_text("site,=cmd()\n@x,-1\ny,<0\nz,2\nw,0.5\n")
    assert run("impute", "a.csv", "--drop", "site", "--out", "b.csv")[0] == 0
    header, *rows = csv.reader((tmp_path / "b.csv").read_text().splitlines())
    assert header == ["site", "'=cmd()", "'=cmd()_mean", "'=cmd()_sd"]
    assert rows[0] == ["'@x", "-1", "-1", "0"] and float(rows[1][2]) < 0 < float(rows[1][3])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fit", "absent.csv"], "no file absent.csv"),
        (["fit", "a.csv", "--family", "normal"], "Unknown family"),
        (["fit", "a.csv"], "--drop or --columns,"),
        (["fit", "a.csv", "--weights", "w"], "no column 'w'"),
        (["fit", "a.csv", "--wieghts", "w"], "--weights"),
        (["fit", "a.csv", "--out", "a.csv"], "overwrite"),
        (["fit", "a.csv", "--out", "no/b.json"], "folder"),
        (["fit", "a.csv", "--thresholds", "x"], "needs numbers"),
        (["fit"], "FILE"),
    ],
)
def test_errors_are_one_line(run, tmp_path, arguments, words):
    (tmp_path / "a.csv").write_text("site,x\nnorth,1\nsouth,2\n")
    code, out, error = run(*arguments)
    assert code != 0 and not out and error.count("\n") == 1 and words in error


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), storage.replacing(tmp_path / "a") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "qmix", "fit", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--family" in finished.stdout and "jax" not in finished.stderr


ENDLESS_FIT = """
import signal, numpy as np, qmix
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.random.default_rng(0).multivariate_normal(np.zeros(2), 0.5 + np.eye(2), 300_000)
qmix.fit(qmix.Gaussian, qmix.Boxes(x - 2, x + 2), accuracy=1e-9, progress=True)
"""


def test_ctrl_c_stops_a_fit():
    with subprocess.Popen([sys.executable, "-c", ENDLESS_FIT], stderr=subprocess.PIPE) as process:
        try:
            shown = b""
            while b"log-likelihood" not in shown and process.poll() is None:
                shown += process.stderr.read1()
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
