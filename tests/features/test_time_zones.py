"""One time gives one prediction, in whichever zone and form it comes."""

import datetime
import sys
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import Booster, DataError, train
from spark_gbdt.features.values.time_zones import find_zone, normalize_zone, to_instants, to_wall_clock

SMALL = {"max_iter": 8, "step_size": 1, "device": "cpu", "num_threads": 1}
ZONES = ["America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu", "-03:30"]
# Every half hour of the days on which some of those zones change their clocks.
STARTS = np.array(["2024-03-10", "2024-04-06", "2024-11-03", "2051-11-05"], "datetime64[s]").astype(np.int64)
SECONDS = (STARTS[:, None] + 1800 * np.arange(48)).ravel()


@pytest.fixture(autouse=True)
def without_spark(monkeypatch):
    """A session that another test has started would make naive times ambiguous."""
    monkeypatch.delitem(sys.modules, "pyspark.sql", raising=False)


@pytest.mark.parametrize(
    ("given", "name"),
    [("Etc/UTC", "UTC"), ("Z", "UTC"), ("+00:00", "UTC"), ("GMT+8", "+08:00"), ("UTC-0330", "-03:30"),
     ("PST", "America/Los_Angeles"), ("Etc/GMT+5", "Etc/GMT+5")],
)  # fmt: skip
def test_names_of_zones(given, name):
    assert normalize_zone(given) == name
    assert find_zone(name).utcoffset(datetime.datetime(2024, 1, 1)) is not None


def test_an_unknown_zone_is_named():
    with pytest.raises(DataError, match="does not know the time zone 'Mars/Olympus'"):
        find_zone("Mars/Olympus")


def test_a_skipped_time_and_a_repeated_one_are_read_as_spark_casts_them():
    times = pa.chunked_array([["2024-03-10 02:30", "2024-11-03 01:30", None]]).cast(pa.timestamp("ms"))
    expected = pa.chunked_array([["2024-03-10 07:30Z", "2024-11-03 05:30Z", None]]).cast(pa.timestamp("ms", "UTC"))
    assert to_instants(times, "America/New_York").equals(expected)
    assert to_wall_clock(expected, "America/New_York")[0].as_py() == datetime.datetime(2024, 3, 10, 3, 30)


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.sampled(4)
def test_a_model_of_instants_reads_naive_times_in_its_zone(zone):
    table = pa.table({"at": pa.array(SECONDS, pa.timestamp("s", zone))})
    label = np.arange(len(SECONDS))
    booster = Booster.from_bytes(train(table, label, **SMALL).to_bytes())
    expected = booster.predict(SECONDS[:, None])
    assert len(set(expected.tolist())) > 100
    naive = [
        datetime.datetime.fromtimestamp(second, find_zone(zone)).replace(tzinfo=None) for second in SECONDS.tolist()
    ]
    aware = [datetime.datetime.fromtimestamp(second, ZoneInfo("Asia/Tokyo")) for second in SECONDS.tolist()]
    texts = [time.isoformat() for time in aware]
    for values in (naive, aware, texts):
        assert [booster.predict({"at": value})[0] for value in values] == expected.tolist()
    is_first = np.array([not time.fold for time in naive])  # a table cannot mark the second of two equal times
    mixed = [str(time) if index % 2 else texts[index] for index, time in enumerate(naive)]
    for values in (naive, aware, texts, mixed):
        assert np.array_equal(booster.predict(pa.table({"at": values}))[is_first], expected[is_first])

    curve = booster.partial_dependence(table, "at")
    assert np.array_equal(curve["prediction"], booster.predict(pa.table({"at": curve["value"]})))
    assert booster.partial_dependence(table, "at", values=naive[:3])["prediction"].to_pylist() == expected[:3].tolist()
    continued = [
        train(pa.table({"at": values}).filter(is_first), label[is_first], initial_model=booster, **SMALL)
        for values in (naive, aware, mixed)
    ]
    assert len({other.fingerprint() for other in continued}) == 1


def test_a_model_of_naive_times_without_a_zone_reads_instants_in_utc():
    booster = train(pa.table({"at": pa.array(SECONDS, pa.timestamp("s"))}), SECONDS % 86_400, **SMALL)
    instants = pa.table({"at": pa.array(SECONDS, pa.timestamp("s", "Asia/Tokyo"))})
    assert np.array_equal(booster.predict(instants), booster.predict(SECONDS[:, None]))
    assert booster.partial_dependence(instants, "at")["value"].type.tz is None
