"""The types and values of columns of text, without Spark."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import DataError
from spark_gbdt.spark.jobs.inputs.cells import Tally, tally
from spark_gbdt.spark.jobs.inputs.kinds import Wishes, conversions
from spark_gbdt.spark.jobs.inputs.rows import Rows
from spark_gbdt.spark.jobs.job_file import Storage

DAY = datetime.date(2024, 1, 31)
AMOUNTS = ["1.5", "2", "3.25", "-4", "5", "6", "7", "8"]


def read(columns, wishes=None, usual_decimal=".", **storage):
    """Each row is a batch of its own, so that tallies must add up."""
    wishes, storage = wishes or Wishes(others="any"), Storage(**storage)
    arrays = {name: pa.array(cells, pa.string()) for name, cells in columns.items()}
    tallies = {name: Tally() for name in columns}
    for name, cells in arrays.items():
        for at in range(len(cells)):
            rows = Rows(pa.record_batch({name: cells[at : at + 1]}), "rows.csv", np.array([at + 1]))
            tallies[name].add(tally(rows, 0, storage.missing, storage.date_formats))
    chosen = conversions(tallies, wishes, storage, usual_decimal)
    return {name: chosen[name](cells).to_pylist() for name, cells in arrays.items()}


def column(cells, wish="any", **settings):
    return read({"x": cells}, Wishes({"x": wish}), **settings)["x"]


def with_types(values):
    return [(type(value), value) for value in values]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", " +2 ", "\u22123", None, ""], [1, 2, -3, None, None]),
        (["9007199254740993"], [9007199254740993]),
        (["1.5", ".5", "2.", "1e3", "-1.5E-2", "-Inf"], [1.5, 0.5, 2.0, 1000.0, -0.015, -np.inf]),
        (["1.5", "NA", "n/a", "#N/A", "NaN", "null", "\\N", "?"], [1.5] + [None] * 7),
        (["1,5", "-0,125", "7", "1,234"], [1.5, -0.125, 7.0, 1.234]),
        (["1.234,5", "1.234", "12,5", "1.234.567"], [1234.5, 1234.0, 12.5, 1234567.0]),
        (["1\xa0234,5", "2 000"], [1234.5, 2000.0]),
        (["1,234.5", "1,234", "1'000.25"], [1234.5, 1234.0, 1000.25]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["01.5", "02"], [1.5, 2.0]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["2024-01-31", "NA"], [DAY, None]),
        (["2024-01-31 10:30", "2024-01-31"], [datetime.datetime(2024, 1, 31, 10, 30), datetime.datetime(2024, 1, 31)]),
        (
            ["2024-01-31T10:30:00.123456789+01:00"],
            [datetime.datetime(2024, 1, 31, 9, 30, 0, 123456, tzinfo=datetime.UTC)],
        ),
        (["12A", "3B", "seat"], ["12A", "3B", "seat"]),
    ],
)
def test_values(cells, values):
    assert with_types(column(cells)) == with_types(values)


@pytest.mark.parametrize("cells", [["00501", "90210"], ["12345678901234567890", "1"]])
def test_codes_stay_text_with_a_warning_unless_they_are_declared_numbers(cells, caplog):
    assert column(cells) == cells
    assert "pass --numeric x" in caplog.text
    assert column(cells, "number") == list(map(float, cells))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("#DIV/0!", r"has '#DIV/0!' in data row 9 of rows.csv\. .*--missing '#DIV/0!'.*--categorical x, or --ignore x"),
        ("-", "--missing=-"),
        ("about 3", "about 3"),
        ("(3.5)", r"\(3.5\)"),
        ("\uff11\uff12", "\uff11\uff12"),
        ("1,5", "--decimal"),
    ],
)
def test_one_odd_cell_does_not_make_a_column_categorical(odd, message):
    with pytest.raises(DataError, match=message):
        column([*AMOUNTS, odd])
    assert column([*AMOUNTS, odd], missing=[odd]) == [*map(float, AMOUNTS), None]
    assert column([*AMOUNTS, odd], "category") == column([*AMOUNTS, odd], "unused") == [*AMOUNTS, odd]


@pytest.mark.parametrize("form", ["{} kg", "${}", "{}%", "{}km", "EUR {}", "{} €"])
def test_numbers_with_units_are_refused(form):
    with pytest.raises(DataError, match=r"looks like numbers.*no unit"):
        column([form.format(amount) for amount in AMOUNTS])


@pytest.mark.parametrize("form", ["{}K", "{}GB", "{}円", "R$ {}", "Rs. {}", "{}km/h", "{}:30", "{} years old"])
def test_numbers_with_what_may_be_a_unit_are_reported(form, caplog):
    cells = [form.format(amount) for amount in AMOUNTS]
    assert column(cells) == cells
    assert "read as text, though 8 of its 8 values look like numbers" in caplog.text


def test_a_row_of_units_is_named():
    with pytest.raises(DataError, match=r"'kg' in data row 1 .*If that row holds units"):
        column(["kg", *AMOUNTS])


def test_a_word_for_missing_may_outnumber_the_numbers():
    with pytest.raises(DataError, match="--missing unknown"):
        column(["unknown"] * 30 + AMOUNTS)


@pytest.mark.parametrize("cells", [["1st", "2nd", "3rd"], ["1", "a", "b", "c", "d"], ["1", "2", *"-" * 30]])
def test_text_that_is_partly_like_numbers_is_reported(cells, caplog):
    assert column(cells) == cells
    assert "Column 'x' is read as text" in caplog.text


@pytest.mark.parametrize(("cells", "usual"), [(["1,234", "5"], "."), (["1.234", "5"], None)])
def test_an_open_decimal_mark_is_asked_for_or_taken_from_other_columns(cells, usual):
    with pytest.raises(DataError, match="Pass --decimal ,"):
        column(cells, usual_decimal=usual)
    for mark in ".,":
        expected = [1.234 if mark in cells[0] else 1234, 5]
        assert column(cells, usual_decimal=usual, decimal=mark) == expected
        assert read({"x": cells, "y": [f"0{mark}5"]}, usual_decimal=usual)["x"] == expected
        assert read({"x": cells}, Wishes({"x": "number"}, decimal=mark), usual)["x"] == expected


@pytest.mark.parametrize(
    ("cell", "form"),
    [("31/01/2024", "%d/%m/%Y"), ("1/31/2024", "%m/%d/%Y"), ("31.01.24", "%d.%m.%y"), ("31 Jan 2024", "%d %b %Y")],
)
def test_other_dates_need_their_format(cell, form):
    with pytest.raises(DataError, match=r"looks like dates.*--date-format"):
        column([cell])
    assert column([cell, "2024-01-31"], date_formats=[form]) == [DAY, DAY]


def test_a_year_of_two_digits_is_not_taken_for_one_of_four():
    with pytest.raises(DataError, match=r"'31/01/24'.*%y"):
        column(["31/01/24"], date_formats=["%d/%m/%Y"])
    assert column(["31/01/24", "31/01/2024"], date_formats=["%d/%m/%Y", "%d/%m/%y"]) == [DAY, DAY]


def test_a_format_keeps_its_time_of_day():
    assert column(["31/01/2024 10:30:00"], date_formats=["%d/%m/%Y %T"]) == [datetime.datetime(2024, 1, 31, 10, 30)]


def test_a_day_that_does_not_exist_is_named():
    with pytest.raises(DataError, match=r"no such day.*--missing 31/02/2024"):
        column(["31/01/2024", "31/02/2024"], date_formats=["%d/%m/%Y"])
    with pytest.raises(DataError, match="'0000-00-00' in data row 2"):
        column(["2024-01-31", "0000-00-00"])


def test_a_number_that_means_missing():
    assert column(["1.5", "-999", "-999.0"], missing=["-999"]) == [1.5, None, None]


def test_na_is_missing_in_text_only_if_the_file_uses_it_so(caplog):
    assert read({"country": ["NA", "ZA"], "x": ["1", ""]})["country"] == ["NA", "ZA"]
    assert "If it means missing, pass --missing NA" in caplog.text
    assert read({"country": ["NA", "ZA"], "x": ["1", "NA"]})["country"] == [None, "ZA"]
    assert read({"country": ["NA", "ZA"], "x": ["1", "NA"]}, Wishes({"x": "any"}))["country"] == ["NA", "ZA"]


def test_a_model_settles_the_types(caplog):
    known = {"Zip": pa.array(["00501", "90210", "NA"], pa.large_string())}
    wishes = Wishes({"Zip": "text", "shop": "whole", "hour": "number", "day": "date"}, categories=known)
    rows = {"zip": ["90210", "NA", "null"], "shop": ["007", "12.0"], "hour": ["08"], "day": [None], "id": ["007"]}
    assert read(rows, wishes) == {
        "zip": ["90210", "NA", None],
        "shop": [7, 12],
        "hour": [8],
        "day": [None],
        "id": ["007"],
    }
    assert not caplog.text
    read({"zip": ["501"]}, wishes)
    assert "the model has not seen, such as '501'" in caplog.text
    with pytest.raises(DataError, match="'hour' must hold numbers, but has 'noon'"):
        read({"hour": ["noon"]}, wishes)


def test_several_faulty_columns_are_named_at_once():
    with pytest.raises(DataError, match=r"(?s)'a'.*\n.*'b'.*\n.*'c'.*\n2 more column"):
        read({name: [*AMOUNTS, "?!"] for name in "abcde"})
