import csv
import gzip
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import qmix
from qmix import storage
from qmix.cli.main import main
from qmix.data import files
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


def test_a_second_table_of_similar_size_compiles_nothing(tmp_path):
    cache, x = tmp_path / "cache", np.random.default_rng(0).normal(size=300).round(1)
    environment = {name: text for name, text in os.environ.items() if not name.startswith("JAX_")}
    environment["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    programs = []
    for rows in (300, 220):
        np.savetxt(tmp_path / "x.csv", x[:rows], header="x", comments="")
        command = [sys.executable, "-m", "qmix", "fit", tmp_path / "x.csv", "--rounded", "0.1"]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        programs.append(set(cache.iterdir()))
    assert programs[0] and programs[0] == programs[1]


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


def write_ratings(path, template, header=""):
    rng = np.random.default_rng(0)
    rows = [(u, i, int(rng.integers(1, 4)) + 2 * (i % 2)) for u in range(9) for i in range(8)]
    rows = [row for row in rows if (row[0] + row[1]) % 4]
    text = header + "".join(template.format(*row) + "\n" for row in rows)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return np.array(rows).T


@pytest.mark.parametrize(
    ("name", "template", "header"),
    [
        ("u.data", "{}\t{}\t{}\t881250949", ""),
        ("ratings.dat", "{}::{}::{}::978300760", ""),
        ("ratings.csv", "{},{},{}.0,964982703", "userId,movieId,rating,timestamp\n"),
        ("a.csv", "x;{2},0;{1};{0}", "Ratings\n\nnote;Stars;Item ID;User\n"),
        ("a.csv", "{}.0,{}.0,{},964982703,", ""),
        ("a.csv.gz", "{},{},{}", "who,what,how\n"),
    ],
)
def test_complete_reads_movielens_and_other_tables(run, tmp_path, name, template, header):
    rows = write_ratings(tmp_path / name, template, header)
    code, out, _ = run("complete", name, "--out", "fit.json", "--test", name, "--json")
    wanted = qmix.complete(*rows).predict(*rows[:2])
    np.testing.assert_array_equal(qmix.load("fit.json").predict(*rows[:2]), wanted)
    rmse = np.sqrt(np.mean((wanted - rows[2]) ** 2))
    assert code == 0 and json.loads(out)["test"]["rmse"] == pytest.approx(rmse)


def test_complete_predicts_and_recommends_with_ids_as_written(run, tmp_path):
    write_ratings(tmp_path / "a.csv", "00{},=film {},{}", "user,item,rating\n")
    assert "54 ratings of 8 items by 9 users" in run("complete", "a.csv", "--out", "fit.json")[1]
    saved = qmix.load("fit.json")
    out = run("complete", "fit.json", "--top", "1", "--users", "007")[1]
    assert out.splitlines()[1].startswith(f"007,'{saved.recommend('007', 1)[0]},")
    (tmp_path / "b.csv").write_text("item,user\n=film 1,003\n")
    header, row = csv.reader(run("complete", "a.csv", "--predict", "b.csv")[1].splitlines())
    assert header == ["user", "item", "prediction", "p_1", "p_2", "p_3", "p_4", "p_5"]
    assert float(row[2]) == pytest.approx(saved.predict("003", "=film 1"), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("user,item,rating\na,b,1\na,b,2\n", "line 2 and line 3. Remove duplicates, or give --dup"),
        ("user,item,rating\na,b,1\na,c,x\n", "(line 3), column 'rating'"),
        ("user,item,rating\na,b,good\na,c,bad\n", "--levels"),
        ("user,item,rating\na,b,1\n,c,2\n", "line 3: the user is missing"),
        ("user,item,rating\n1,1,1\n2,NA,2\n", "line 3: the item is missing"),
        ("name,alien,brazil,cube\nann,1,2,3\n", "--columns"),
    ],
)
def test_complete_names_what_is_wrong(run, tmp_path, text, words):
    (tmp_path / "a.csv").write_text(text)
    code, out, error = run("complete", "a.csv")
    assert code == 1 and not out and error.count("\n") == 1 and words in error


@pytest.mark.parametrize("oddity", ["", "\n", ",,\n", '"7",8,9\n'])
def test_a_long_file_is_read_like_a_short_one(tmp_path, monkeypatch, oddity):
    lines = [f"{k}, 0{k % 7} ,{k % 5 or ''}\n" for k in range(2000)]
    lines.insert(1500, oddity)
    (tmp_path / "a.csv").write_text("title\n\na,b,c\n" + "".join(lines))
    by_line = files.read_table(tmp_path / "a.csv")
    monkeypatch.setattr(files, "_HEAD", 3000)
    at_once = files.read_table(tmp_path / "a.csv")
    assert isinstance(at_once.lines, range) == (not oddity) and [*at_once.lines] == by_line.lines
    np.testing.assert_equal(at_once.columns, by_line.columns)
