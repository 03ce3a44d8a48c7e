import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qmix
from qmix.data.cells import parse_cell

CLEAN = "lead,zinc\n1.5,<0.5\n2.25,> 10\nNA,3\n-4.5,\n"
LOWER = [[1.5, -np.inf], [2.25, 10], [-np.inf, 3], [-4.5, -np.inf]]
UPPER = [[1.5, 0.5], [2.25, np.inf], [np.inf, 3], [-4.5, np.inf]]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return qmix.read(path, **options)

    return read


def assert_clean(data):
    assert data.names == ("lead", "zinc")
    np.testing.assert_array_equal(data.lower, LOWER)
    np.testing.assert_array_equal(data.upper, UPPER)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", " ,  "),
        "\n" + CLEAN.replace("\n", "\n,\n\n"),
        "Well survey\n\n" + CLEAN,
        "Well survey,\n" + CLEAN,
        "Wells, 2020\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("NA", "#n/a").replace("-4", "\u22124"),
    ],
)
def test_the_same_table_saved_another_way(read, text):
    assert_clean(read(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,ND\n", r"line 3\), column 'b'.*detection limit.*<0.5"),
        ("a,b\n1,2\n3,2..5\n", r"line 3\), column 'b'.*not a number"),
        ("site,b\nx,2\ny,3\n", "'site' holds text"),
        ("ID,b\n17,2\n5,3\n", "'ID' looks like an identifier"),
        (",a,b\n0,1.5,2\n1,2.5,3\n", "identifier"),
        ('a,b\n"1,234",2\n5,3\n', "decimals or thousands"),
        ("a;b\n1.234;2,5\n5;3\n", "decimal comma"),
        ("1,2\n3,4\n", "should name the columns"),
        ("a\n1,5\n2,5\n", "decimal commas"),
        ("a,b\n1,2\n3\n4,5\n", "Line 3 has 1 cells"),
        ("a,b\n1,2\n3,4,5\n4,5\n", "Line 3 has 3 cells"),
        ("a,b\n1,2\nTotal,2\n", "summary"),
        ("a,a\n1,2\n", "Two columns"),
        ("a_lower,b\n1,2\n", "a_upper"),
        ("a_lower,a_upper\n1,2\n3,\n", "row 1, column 'a'"),
        ("a_lower,a_upper,count\n0,1,5\n1,2,7\n", "frequency table"),
        ("a,b\n", "no rows"),
        ("", "empty"),
        ("a,µ\n1,2\n".encode("latin-1"), "UTF-8"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_roles(read):
    text = "id,Y_Lower,y_UPPER,grade,soil,N\n1,0,1,low,clay,2\n2,1,inf,High,sand,3\n"
    roles = {"ordinal": {"grade": ["low", "high"]}, "covariates": "soil", "weights": "n"}
    data = read(text, drop="id", log="y", **roles)
    assert data.names == ("log(Y)", "grade") and data.levels == (None, ("low", "high"))
    assert data.covariate_names == ("soil=sand",)
    np.testing.assert_array_equal(data.lower, [[-np.inf, 0], [0, 1]])
    np.testing.assert_array_equal(data.weights, [2, 3])
    np.testing.assert_array_equal(read("a\n0\n2\n", thresholds=[-1, 1]).upper, [[-1], [np.inf]])
    np.testing.assert_array_equal(read("a\n3\n<2\n", rounded=1).upper, [[3.5], [2]])
    np.testing.assert_array_equal(read('a\n"1,234"\n', decimal=",").upper, [[1.234]])


def test_excel_and_parquet(tmp_path):
    frame = pd.DataFrame({"lead": [1.5, 2.25, None, -4.5], "zinc": ["<0.5", "> 10", "3", None]})
    frame.to_parquet(tmp_path / "a.parquet")
    assert_clean(qmix.read(tmp_path / "a.parquet"))
    with pd.ExcelWriter(tmp_path / "a.XLSX", engine="openpyxl") as book:
        frame.to_excel(book, sheet_name="wells", index=False, startrow=2, startcol=1)
        book.sheets["wells"]["A1"] = "Well survey"
        frame.to_excel(book, sheet_name="copy")
    assert_clean(qmix.read(tmp_path / "a.XLSX", sheet="wells"))
    with pytest.raises(ValueError, match="sheet="):
        qmix.read(tmp_path / "a.XLSX")


ORDER = ["low", "mid", "high"]
GRADES, VALUES = ["high", "low", None, "mid"], [1.0, None, 3.0, 4.0]
PANDAS = pd.DataFrame({"grade": pd.Categorical(GRADES, ORDER, ordered=True), "x": VALUES})


@pytest.mark.parametrize(
    "frame",
    [
        PANDAS,
        pl.DataFrame({"grade": pl.Series(GRADES, dtype=pl.Enum(ORDER)), "x": VALUES}),
        pa.Table.from_pandas(PANDAS),
    ],
)
def test_frames_keep_names_and_the_order_of_categories(frame):
    data = qmix.from_frame(frame)
    assert data.names == ("grade", "x") and data.levels == (tuple(ORDER), None)
    np.testing.assert_array_equal(data.lower, [[2, 1], [0, -np.inf], [-np.inf, 3], [1, 4]])


def test_text_without_an_order_is_refused():
    with pytest.raises(ValueError, match="no order"):
        qmix.from_frame(pd.DataFrame({"grade": pd.Categorical(GRADES)}), ordinal=True)


@given(a=st.floats(allow_nan=False), b=st.floats(allow_nan=False), space=st.sampled_from(["", " "]))
def test_cells_read_back(a, b, space):
    assert parse_cell(f"[{a},{space}{b})") == (a, b)
    assert parse_cell(f"({a};{space}{b}]".replace(".", ","), ",") == (a, b)
    assert parse_cell(f"<{space}{a}") == (-np.inf, a)
