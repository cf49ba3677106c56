"""What a checkpoint belongs to, and what happens to a damaged one. The parity test resumes every kind of fit."""

import os
import re
import sys
import sysconfig
import threading
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_gbdt import Booster, SettingError, train
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.io.stores import LocalStore
from spark_gbdt.training.checkpoints.folder import CheckpointFolder
from spark_gbdt.training.checkpoints.functions import describe_function, may_read_data
from tests.collective.workers import run_in_threads
from tests.fitting import CutOff, cut_off_at, fit_with_summary
from tests.tables import MIXED, modelling_table

TABLE = modelling_table(800)
FIT = MIXED | {"label": "amount", "objective": "squared", "max_iter": 7, "max_depth": 3}


def fit(folder, table=TABLE, on_round=None, **changes):
    arguments = FIT | {"checkpoint_dir": folder, "checkpoint_interval": 2} | changes
    return fit_with_summary(SingleProcess(), table, arguments, on_round=on_round)


def stored(folder):
    return sorted(folder.glob("*/*.gbdt"))


def changed(name, change):
    values = TABLE[name].to_pylist()
    change(values)
    return TABLE.set_column(TABLE.column_names.index(name), name, pa.array(values, TABLE[name].type))


def swap_first_two(values):
    assert values[0] != values[1]
    values[:2] = values[1::-1]


def rename_a_city(values):
    values[:] = ["Zürick" if city == "Zürich" else city for city in values]


def test_the_last_two_are_kept_and_are_models(tmp_path):
    booster = train(TABLE, **FIT, checkpoint_dir=tmp_path, checkpoint_interval=2, keep_checkpoints=True)
    assert booster.fingerprint() == train(TABLE, **FIT).fingerprint()
    assert [path.name[:12] for path in stored(tmp_path)] == ["round-000004", "round-000006"]
    assert np.array_equal(Booster.load(stored(tmp_path)[1]).predict(TABLE), booster.predict(TABLE, num_trees=6))


def test_other_workers_and_another_interval_resume(tmp_path):
    booster, _ = fit(tmp_path)
    arguments = FIT | {"checkpoint_dir": tmp_path, "checkpoint_interval": 5, "max_memory_in_mb": 9}
    shards = [TABLE[:0], TABLE[500:], TABLE[:500]]
    for resumed, summary in run_in_threads(3, lambda item: fit_with_summary(item, shards[item.rank], arguments)):
        assert (resumed.to_bytes(), summary.resumed_rounds) == (booster.to_bytes(), 6)


@pytest.mark.parametrize(
    "other",
    [
        {"table": TABLE[1:]},
        {"table": changed("amount", swap_first_two)},
        {"table": changed("level", swap_first_two)},
        {"table": changed("city", rename_a_city)},
        {"weight": "weight"},
        {"validation": "held"},
        {"seed": 1},
        {"max_iter": 8},
        {"column_encodings": {"city": "one_hot"}},
        {"custom_objective": lambda labels, margins: (margins - labels, margins * 0 + 2)},
        {"initial_model": partial(train, TABLE, **FIT)},
    ],
)
@pytest.mark.sampled(4)
def test_two_fits_share_a_folder_and_neither_resumes_from_the_other(tmp_path, other):
    other = {name: item() if name == "initial_model" else item for name, item in other.items()}
    summaries = [fit(tmp_path, **changes)[1] for changes in ({}, other, {})]
    assert [item.resumed_rounds for item in summaries] == [0, 0, 6] and len(stored(tmp_path)) == 4


def test_a_function_counts_by_its_code_and_all_that_it_refers_to():
    def function(factor=1, table=(1, 2), default=0, code="x * factor", is_object=False):
        names = {"np": np, "factor": factor, "table": np.array(table), "__name__": "__main__"}
        exec(f"def helper(x): return np.abs({code}) + table + helper(0)", names)
        exec(f"def loss(x, y={default}): return [helper(own) for own in x]", names)
        exec("class Loss:\n def __call__(self, x): return loss(x)", names)
        return describe_function(names["Loss"]() if is_object else partial(names["loss"], y=3))

    for same in (function, partial(function, is_object=True)):
        others = [same(factor=2), same(table=(1, 3)), same(default=1), same(code="x / factor")]
        assert same() == same() and same() not in others


@pytest.mark.parametrize(
    "source",
    [
        "import argparse; own = argparse.Namespace(alpha=N)\ndef loss(): return own.alpha",
        "import pandas; own = pandas.Series([N], ['a'])\ndef loss(): return own",
        "import decimal, logging; own = decimal.Decimal(N), logging.getLogger('x')\ndef loss(): return own",
        "import numpy; own = numpy.array([range(N), {'a', 'b'}], object)\ndef loss(): return own",
        "import numpy; own = numpy.random.default_rng(N)\ndef loss(): return own, numpy.sum",
        "import numba\n@numba.njit\ndef loss(): return N",
        "import numpy\n@numpy.vectorize\ndef loss(): return N",
        "import functools\n@functools.cache\ndef loss(): return N",
        "import contextlib\n@contextlib.contextmanager\ndef loss(): yield N",
        "import types; own = types.ModuleType('mine'); own.alpha = N\ndef loss(): return own.alpha",
        "import abc\nclass Own(abc.ABC): alpha = N\nclass Loss(Own): pass\nloss = Loss()",
        "class Loss:\n __slots__ = ('alpha',)\nloss = Loss(); loss.alpha = N",
        "class Loss:\n @property\n def alpha(self): return N\nloss = Loss()",
        "class Loss:\n @classmethod\n def of(cls): return N\nloss = Loss.of",
        "import dataclasses\n@dataclasses.dataclass\nclass Loss: alpha: int\nloss = Loss(N)",
        "import enum, collections\nclass Own(enum.IntEnum): A = N\nloss = collections.namedtuple('T', 'a')(Own.A)",
        "def make():\n if 0: unset = 1\n return lambda: unset + N\nloss = make()",
    ],
)
def test_a_change_is_noticed_wherever_it_hides(source):
    def with_number(number):
        names = {"__name__": "__main__"}
        exec(re.sub(r"\bN\b", str(number), source), names)
        return describe_function(names["loss"])

    assert with_number(2) == with_number(2) != with_number(3)


@pytest.mark.parametrize(
    "source",
    [
        "import mine.losses\ndef loss(): return mine.losses.focal()",
        "def loss():\n import mine.losses\n return mine.losses.focal()",
        "def loss():\n from mine.losses import focal\n return focal()",
        "def loss():\n from . import losses\n return losses.focal()",
        "def loss():\n import mine.losses as own, numpy, no_such_module\n return own.focal()",
        "from mine import losses\ndef loss(own=losses): return own.focal()",
    ],
)
def test_a_change_in_the_users_package_is_noticed(tmp_path, monkeypatch, source):
    def with_number(folder, number):
        (tmp_path / folder / "mine").mkdir(parents=True)
        (tmp_path / folder / "mine" / "losses.py").write_text(f"def focal(): return {number}")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path / folder)
            exec(source, names := {"__name__": "__main__", "__package__": "mine"})
            try:
                return describe_function(names["loss"])
            finally:
                for name in ("mine", "mine.losses"):
                    sys.modules.pop(name, None)

    assert with_number("a", 2) == with_number("b", 2) != with_number("c", 3)


@pytest.mark.parametrize(
    "source",
    [
        "from mine.losses import loss",
        "from mine.losses import Loss; loss = Loss()",
        "import mine.losses\ndef loss(): return mine.losses.loss()",
        "def loss():\n from mine import losses\n return losses.loss()",
    ],
)
def test_a_change_in_a_helper_of_an_installed_package_is_noticed(tmp_path, monkeypatch, source):
    def with_number(folder, number):
        (package := tmp_path / folder / "site-packages" / "mine").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "helpers.py").write_text(f"GAMMA = {number}")
        (package / "losses.py").write_text(
            "from mine import helpers\ndef loss(): return helpers.GAMMA\nclass Loss:\n def __call__(self): loss()"
        )
        with monkeypatch.context() as patch:
            patch.syspath_prepend(package.parent)
            exec(source, names := {"__name__": "__main__"})
            try:
                return describe_function(names["loss"])
            finally:
                for name in ("mine", "mine.losses", "mine.helpers"):
                    sys.modules.pop(name, None)

    assert with_number("a", 2) == with_number("b", 2) != with_number("c", 3)


def test_a_fit_does_not_resume_once_its_objective_reads_another_environment(tmp_path, monkeypatch):
    def damped(labels, margins):
        return margins - labels, margins * 0 + float(os.environ["DAMPING"])

    resumed = []
    for damping in "232":
        monkeypatch.setenv("DAMPING", damping)
        resumed.append(fit(tmp_path, custom_objective=damped)[1].resumed_rounds)
    assert resumed == [0, 0, 6]


def test_a_forests_checkpoint_is_the_mean_of_its_trees(tmp_path):
    booster, _ = fit(tmp_path, boosting_type="forest")
    checkpoint = Booster.load(stored(tmp_path)[0])
    np.testing.assert_allclose(checkpoint.predict(TABLE), booster.predict(TABLE, num_trees=4), atol=1e-5)
    assert Booster.from_bytes(checkpoint.to_bytes()).fingerprint() == checkpoint.fingerprint()
    resumed, summary = fit(tmp_path, boosting_type="forest")
    assert (resumed.to_bytes(), summary.resumed_rounds) == (booster.to_bytes(), 6)


def test_libraries_count_alike_wherever_they_are_installed(monkeypatch):
    teacher = train(TABLE, **FIT)

    def loss(labels, margins):
        return margins - teacher.predict(TABLE), np.ones(len(labels))

    expected = describe_function(loss)
    monkeypatch.setattr(
        "spark_gbdt.training.checkpoints.functions._LIBRARY_FOLDERS", sysconfig.get_path("stdlib") + "/"
    )
    assert describe_function(loss) == expected
    teacher = train(TABLE[1:], **FIT)
    assert describe_function(loss) != expected


def test_objects_that_refer_to_each_other_are_described_once():
    nodes = [[] for _ in range(8)]
    for node in nodes:
        node += nodes
    assert repr(describe_function(nodes)).count("list") == 9


def test_a_function_that_cannot_be_described_is_refused_with_checkpoints(tmp_path):
    with pytest.raises(SettingError, match=r"must be picklable.*lock"):
        fit(tmp_path, custom_metric=lambda *_, lock=threading.Lock(): 0)  # noqa: B008


@pytest.mark.parametrize("damage", ["empty", "torn", "flipped", "another model", "renamed", "a folder"])
@pytest.mark.sampled(4)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(tmp_path, caplog, damage):
    booster, _ = fit(tmp_path)
    older, newest = stored(tmp_path)
    data = newest.read_bytes()
    if damage == "a folder":
        newest.unlink()
        newest.mkdir()
    else:
        damaged = {"empty": b"", "torn": data[:-9], "flipped": data[:200] + bytes([data[200] ^ 1]) + data[201:]}
        damaged |= {"another model": train(TABLE[9:], **FIT).to_bytes(), "renamed": older.read_bytes()}
        newest.write_bytes(damaged[damage])
    resumed, summary = fit(tmp_path)
    assert (resumed.to_bytes(), summary.resumed_rounds) == (booster.to_bytes(), 4)
    assert newest.name in summary.warnings[0] and summary.warnings[0] in caplog.messages


def test_a_full_disk_does_not_end_the_fit(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(LocalStore, "write", refuse)
    booster, summary = fit(tmp_path)
    assert booster.num_trees == 7 and len(summary.warnings) == 3 and "No space left" in summary.warnings[0]


def test_a_store_that_hangs_is_waited_for_once(tmp_path, monkeypatch):
    answered, calls = threading.Event(), []
    monkeypatch.setattr("spark_gbdt.training.checkpoints.folder._STORE_SECONDS", 0.5)
    monkeypatch.setattr(CheckpointFolder, "write", lambda *_: calls.append(None) or answered.wait())
    booster, summary = fit(tmp_path)
    answered.set()
    assert (booster.num_trees, len(calls), len(summary.warnings)) == (7, 1, 3)
    assert "no answer in 0.5 s" in summary.warnings[0] and "still not returned" in summary.warnings[1]


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.sampled(2)
def test_early_stopping_goes_on_from_every_round(tmp_path, continues):
    """Also from one past the best round, and in a continued fit that never improves on its model."""
    stopping = {"validation": "held", "early_stopping_rounds": 3, "step_size": 1, "max_iter": 50}
    stopping |= {"initial_model": train(TABLE, **FIT | stopping)} if continues else {}
    whole = train(TABLE, **FIT | stopping)
    for last in range(1, len(*whole.history.values()) + 1):
        with pytest.raises(CutOff):
            fit(tmp_path / str(last), on_round=cut_off_at(last), checkpoint_interval=1, **stopping)
        resumed, summary = fit(tmp_path / str(last), **stopping)
        assert (resumed.to_bytes(), summary.resumed_rounds) == (whole.to_bytes(), last)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("file/below", "cannot be written to"),
        ("nosuch://a/b", "cannot be opened"),
        ("dbfs:/a", "cannot be opened"),
        ("", "must be a path or URI"),
    ],
)
def test_a_folder_that_will_not_do_is_refused_at_once(tmp_path, monkeypatch, location, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SettingError, match=f"checkpoint_dir .*{message}"):
        train(None, checkpoint_dir=location)


def test_a_uri_with_one_slash_is_no_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(TABLE, **FIT, checkpoint_dir=f"file:{tmp_path}/kept", checkpoint_interval=7, keep_checkpoints=True)
    assert len(stored(tmp_path / "kept")) == 1


def test_a_refit_has_no_checkpoints(tmp_path):
    with pytest.raises(SettingError, match="checkpoint_dir cannot go with refit"):
        train(TABLE, **FIT, initial_model=train(TABLE, **FIT), refit=True, checkpoint_dir=tmp_path)


@pytest.mark.parametrize("setting", ["custom_objective", "custom_metric"])
@pytest.mark.parametrize("task", [{}, {"label": "city", "objective": "softmax", "features": ["level"]}], ids=str)
def test_a_change_in_a_file_that_a_function_reads_starts_a_new_fit(setting, task, tmp_path):
    def read_cost():
        return float((tmp_path / "cost").read_text())

    def objective(labels, margins):
        targets = labels if margins.ndim == 1 else labels[:, None] == np.arange(margins.shape[1])
        costs = 1 + read_cost() * (margins < targets)
        return costs * (margins - targets), costs

    def metric(labels, predictions, weights):
        return (read_cost() * predictions**2).mean()

    changes = task | {setting: objective if setting == "custom_objective" else metric, "max_iter": 3}
    changes |= {"categorical": []} if task else {}
    table, folder = TABLE.filter(TABLE["city"].is_valid()), tmp_path / "checkpoints"
    (tmp_path / "cost").write_text("1")
    fit(folder, table, **changes)
    arguments, shards = FIT | changes | {"checkpoint_dir": folder}, [table[:0], table[300:], table[:300]]
    for _, summary in run_in_threads(3, lambda item: fit_with_summary(item, shards[item.rank], arguments)):
        assert summary.resumed_rounds == 2
    (tmp_path / "cost").write_text("4")
    booster, summary = fit(folder, table, **changes)
    assert summary.resumed_rounds == 0 and f"another {setting}" in summary.warnings[0]
    assert booster.fingerprint() == train(table, **FIT | changes).fingerprint()


@pytest.mark.parametrize("reader", ["numpy", "arrow"])
def test_a_change_in_a_file_counts_though_no_made_up_row_shows_it(reader, tmp_path):
    """The file has a cost for each row of the fit, so the function fails on any others. It also keeps a log."""
    path, log = str(tmp_path / "costs.parquet"), tmp_path / "log"

    def from_numpy(labels, margins):
        with open(log, "a") as file:
            file.write("called")
        costs = np.load(tmp_path / "costs.npy")
        return costs * (margins - labels), costs

    def from_arrow(labels, margins):
        costs = pq.read_table(path)["cost"].to_numpy()
        return costs * (margins - labels), costs

    resumed, objective = [], from_numpy if reader == "numpy" else from_arrow
    for first_cost in (1, 1, 9):
        costs = np.append(first_cost, np.ones(TABLE.num_rows - 1))
        np.save(tmp_path / "costs.npy", costs)
        pq.write_table(pa.table({"cost": costs}), path)
        resumed.append(fit(tmp_path / "checkpoints", custom_objective=objective)[1].resumed_rounds)
    assert resumed == [0, 6, 0]


def test_only_a_function_that_may_read_data_gets_made_up_rows():
    assert may_read_data(lambda labels, margins: np.load("costs.npy"))
    assert not may_read_data(lambda labels, margins: (margins - labels, np.ones_like(margins.spread)))
