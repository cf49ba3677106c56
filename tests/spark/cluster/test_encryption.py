"""Which of Spark's settings make a fit encrypt. test_local_cluster.py has a cluster that really has them on."""

import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from pyspark.errors import PySparkException

from spark_gbdt import GBDTError
from spark_gbdt.collective.mesh import Mesh
from spark_gbdt.dataset import spill
from spark_gbdt.spark.driver import cluster, executors, training
from spark_gbdt.spark.driver.cluster import Encryption, find_encryption
from spark_gbdt.spark.executor.train_task import Worker
from spark_gbdt.spark.runtime import session
from tests.spark.support import regressor, train_small, watch_broadcasts


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (False, False, False)),
        ({"authenticate": "true", "ssl.enabled": "true", "network.crypto.enabled": "false"}, (False, False, False)),
        ({"network.crypto.enabled": "true"}, (True, True, False)),
        ({"authenticate.enableSaslEncryption": "TRUE "}, (True, True, False)),
        ({"ssl.rpc.enabled": "true"}, (True, True, False)),
        ({"io.encryption.enabled": "true"}, (False, False, True)),
    ],
)
def test_sparks_settings_decide(settings, expected):
    context = SimpleNamespace(_conf={f"spark.{name}": value for name, value in settings.items()})
    assert find_encryption(SimpleNamespace(sparkContext=context)) == Encryption(*expected)


@pytest.mark.parametrize(
    ("shown", "refuses_others", "expected"),
    [
        ({"spark.master": "yarn"}, False, (False, True, False)),
        ({"spark.master": "yarn", "spark.io.encryption.enabled": "true"}, False, (False, True, True)),
        ({"spark.master": "yarn"}, True, (True, True, True)),
        ({}, False, (True, True, True)),
    ],
)
def test_what_a_connect_server_hides_counts_as_on(monkeypatch, shown, refuses_others, expected):
    def get(key, default):
        if refuses_others and key not in shown:
            raise PySparkException(f"[CONFIG_NOT_AVAILABLE] Configuration {key} is not available.")
        return shown.get(key, default)

    for module in (cluster, session):
        monkeypatch.setattr(module, "is_connect", lambda _: True)
    assert find_encryption(SimpleNamespace(conf=SimpleNamespace(get=get))) == Encryption(*expected)


@pytest.mark.spark
@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.quick
def test_an_encrypted_fit_has_tls_everywhere_spills_no_value_and_gives_the_same_model(
    frame, table, monkeypatch, tmp_path, is_on
):
    class Observed(Worker):
        def _train(self, batches, task, rendezvous, link):
            close_mesh, close_shelf, seen = Mesh.close, spill.SpillStore.__exit__, {}

            def note_connections(mesh):
                connections = [*mesh._data.values(), *mesh.heartbeats._connections.values()]
                seen["peers"] = [hasattr(stream, "cipher") and bool(stream.cipher()) for stream in connections]
                close_mesh(mesh)

            def note_file(rows, *error):
                seen["readable"] = "東京".encode() in os.pread(rows._file.fileno(), 1 << 30, 0)
                close_shelf(rows, *error)

            with (
                patch.object(Mesh, "close", note_connections),
                patch.object(spill.SpillStore, "__exit__", note_file),
                patch.object(spill, "free_host_bytes", lambda: 0),
            ):
                results = super()._train(batches, task, rendezvous, link)
            seen["driver"] = bool(link._stream._writer.get_extra_info("cipher"))
            (tmp_path / str(rendezvous.rank)).write_text(json.dumps(seen))
            return results

    monkeypatch.setattr(training, "Worker", Observed)
    monkeypatch.setattr(training, "find_encryption", lambda _: Encryption(is_on, is_on, is_on))
    model = regressor(numWorkers=2, checkpointDir=tmp_path / "kept", checkpointInterval=2).fit(frame)
    assert (model.booster.fingerprint(), model.summary.warnings) == (train_small(table, "delay").fingerprint(), [])
    assert model.summary.encrypted == ("encrypted with TLS" in str(model.summary)) == is_on
    for rank in "01":
        assert json.loads((tmp_path / rank).read_text()) == {
            "peers": [is_on] * 2,
            "driver": is_on,
            "readable": not is_on,
        }


@pytest.mark.spark
@pytest.mark.classic("only classic PySpark passes a large task through files")
@pytest.mark.parametrize("fails", [False, True])
def test_a_large_task_is_in_a_file_without_its_keys_and_only_during_its_stage(spark, frame, monkeypatch, fails):
    ballast, seen = b"ballast" + os.urandom(1_200_000), watch_broadcasts(spark, monkeypatch)
    monkeypatch.setattr(executors, "runs_tasks_here", lambda _: False)
    monkeypatch.setattr(training, "find_encryption", lambda _: Encryption(True, True, False))
    estimator = regressor(numWorkers=2, customMetric=lambda *_: len(ballast) / (not fails))
    if fails:
        with pytest.raises(GBDTError, match="division by zero"):
            estimator.fit(frame)
    else:
        assert estimator.fit(frame).booster.history["custom"] == [len(ballast)] * 4
    assert len(seen) == 2  # the first check and the workers
    for broadcast, file in seen:
        assert b"ballast" in file and b"PRIVATE KEY" not in file
        assert not broadcast._jbroadcast.isValid() and not Path(broadcast._path).exists()
    assert frame.mapInArrow(lambda batches: batches, frame.schema).count() == 600
