"""The header and the rows of a CSV file, without Spark."""

import pyarrow as pa
import pytest

from spark_gbdt import DataError, SettingError
from spark_gbdt.spark.jobs.inputs.formats import format_by_name, format_of_files
from spark_gbdt.spark.jobs.inputs.layout import SEPARATORS, Dialect, Layout, column_names, find_layout
from spark_gbdt.spark.jobs.inputs.rows import FILE, RAGGED, START, CsvRows

BODY = "a,b,late\n1,2,late\n3,4,no\n"
LAYOUT = Layout(Dialect(), 3, ("a", "b", "late"), rows_above=1)


@pytest.mark.parametrize(
    ("head", "separator", "rows_above"),
    [
        (BODY, ",", 0),
        ('\ufeff"a" , b ,late\r\n1,2,3\r\n', ",", 0),
        ("a;b;late\n1,5;2,5;3,5\n1,5;2,5;3,5\n", ";", 0),
        (BODY.replace(",", "\t"), "\t", 0),
        (BODY.replace(",", "|"), "|", 0),
        ("sep=;\n" + BODY.replace(",", ";"), ";", 1),
        ("Flights\n\n" + BODY, ",", 1),
        ("Flights,,\n,,\n" + BODY, ",", 1),
        ("Flights, delays, and more\nExported,today\n" + BODY, ",", 2),
        ("in,in,out\n" + BODY, ",", 1),
        ("Target,late\n" + BODY, ",", 1),
        ("Target,late,\n" + BODY, ",", 1),
    ],
)
def test_the_header_is_found(head, separator, rows_above):
    assert find_layout(head, Dialect(), SEPARATORS, {"late"}) == Layout(
        Dialect(separator), 3, ("a", "b", "late"), rows_above
    )


def test_a_row_whose_value_is_the_labels_name_is_no_header():
    assert find_layout(",a,late\n0,x,late\n1,y,no\n", Dialect(), SEPARATORS, {"late"}).header == ("", "a", "late")


def test_what_is_given_is_not_looked_for():
    assert find_layout("late,x\n1::2\n", Dialect(), ["::"], {"late"}, False, 1) == Layout(Dialect("::"), 2, None, 1)
    with pytest.raises(DataError, match="no rows after the 5"):
        find_layout(BODY, Dialect(), SEPARATORS, (), skip_rows=5)


def test_unnamed_and_repeated_columns():
    layout = Layout(Dialect(), 4, ("", "x", "late", "X"))
    assert column_names(layout, {"late"}) == ["_c0", "x_2", "late", "X_4"]
    with pytest.raises(DataError, match=r"Columns 2 and 4 .*'x'.*--ignore x"):
        column_names(layout, {"x"})


def parsed(text, file="file:///rows.csv", start=0):
    """As Spark's reader gives the lines."""
    for line in text.splitlines():
        cells = line.split(",")
        own = {name: cell or None for name, cell in zip("abc", [*cells, "", ""], strict=False)}
        yield own | {RAGGED: None if len(cells) == 3 else line, FILE: file, START: start}


def body(*rows, size=100, **settings):
    schema = pa.schema({**dict.fromkeys([*"abc", RAGGED, FILE], pa.string()), START: pa.int64()})
    found = list(CsvRows(LAYOUT, **settings)(pa.Table.from_pylist(list(rows), schema).to_batches(size)))
    return [cell for own in found for cell in own.batch["a"].to_pylist()], sum(own.dropped for own in found)


@pytest.mark.parametrize("size", [1, 2, 100])
def test_titles_headers_and_blank_rows_go_in_every_file(size):
    first = parsed("Title\n,,\na,b,late\n1,2,3\n,,\n,,,,,\nA,B,Late\n4,5,6,,")
    rows = [*first, *parsed("a,b,late\n7,8,9", "second"), *parsed("10,11,12", "second", start=512)]
    assert body(*rows, size=size) == (["1", "4", "7", "10"], 0)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("4,5", r"3 columns, but 2 cell\(s\) in data row 2 of /rows.csv: '4,5'"),
        ("4,5,6,7", "needs quotes"),
        (",,,7", "4 cell"),
        ("Total,5,6", "row of totals"),
    ],
)
def test_bad_rows(line, message, size):
    rows = list(parsed(f"a,b,late\n1,2,3\n{line}\n,,"))
    with pytest.raises(DataError, match=f"{message}.*--bad-rows drop"):
        body(*rows, size=size)
    assert body(*rows, size=size, bad_rows="drop") == (["1"], 1)
    assert body(*rows, size=size, bad_rows="keep") == (["1", line.split(",")[0] or None], 0)


@pytest.mark.parametrize("size", [1, 100])
def test_a_file_with_another_header_is_named(size):
    with pytest.raises(DataError, match=r"^other\.csv has .* where the header 'a,b,late' should be"):
        body(*parsed(BODY), *parsed("b,a,late\n1,2,3", "other.csv"), size=size)


def test_a_short_file_without_the_header_is_not_taken_for_a_title():
    with pytest.raises(DataError, match=r"other\.csv has '1,2,3'"):
        body(*parsed(BODY), *parsed("1,2,3", "other.csv"))


def test_formats_by_suffix():
    names = ["a.CSV", "a.tsv.gz", "s3a://b/a.jsonl", "a.snappy.orc/", "*.parquet", "a.svm", "a.txt", "rows"]
    assert list(map(format_by_name, names)) == ["csv", "csv", "json", "orc", "parquet", "libsvm", None, None]
    assert format_of_files("rows", ["rows/000000_0", "rows/part-0.snappy.parquet"]) == "parquet"
    for files, message in [(["a.csv", "b.json"], "--format"), (["a.xlsx"], "as CSV"), ([], "no data")]:
        with pytest.raises(SettingError, match=message):
            format_of_files("rows", files)
