import threading
import zipfile

import pytest

from spark_gbdt.spark.runtime import jar
from spark_gbdt.spark.runtime.jar import USE_JAR, JarUnavailable, java_class, load_jar

pytestmark = pytest.mark.spark
no_jvm = pytest.mark.classic("a client has no JVM")


def test_tasks_find_the_classes_in_a_session_that_has_run_jobs(spark):
    spark.range(3).count()
    load_jar(spark)
    load_jar(spark)
    rows = spark.sql("SELECT reflect('sparkgbdt.Build', 'digest') FROM range(2)").collect()
    assert [row[0] for row in rows] == [jar._read_jar()[1]] * 2


@no_jvm
def test_another_session_on_another_thread_finds_them_too(spark):
    found = []
    thread = threading.Thread(target=lambda: found.append(java_class(spark.newSession(), "Build").digest()))
    thread.start()
    thread.join()
    assert found == [jar._read_jar()[1]]


@no_jvm
def test_no_task_fetches_a_copy_that_ends_with_another_session(spark):
    load_jar(spark)
    load_jar(spark.newSession())
    listed = spark.sparkContext._jsc.sc().listJars().mkString(" ").split()
    assert [url.split("/", 3)[3] for url in listed if "spark-gbdt" in url] == [
        f"jars/spark-gbdt-{jar._read_jar()[1]}.jar"
    ]


@no_jvm
def test_a_jar_that_the_user_adds_later_does_not_hide_it(spark, tmp_path):
    session = spark.newSession()
    load_jar(session)
    zipfile.ZipFile(tmp_path / "users.jar", "w").close()
    session.sql(f"ADD JAR {tmp_path}/users.jar")
    assert session.sql("SELECT reflect('sparkgbdt.Build', 'digest') FROM range(1)").head()[0] == jar._read_jar()[1]


def test_a_setting_turns_the_jar_off(spark):
    load_jar(spark)
    spark.conf.set(USE_JAR, "False")
    try:
        with pytest.raises(JarUnavailable, match="useJar is false"):
            load_jar(spark)
    finally:
        spark.conf.unset(USE_JAR)


@no_jvm
def test_the_classes_of_another_version_are_not_used(spark, monkeypatch):
    load_jar(spark)
    content, _ = jar._read_jar()
    monkeypatch.setattr(jar, "_read_jar", lambda: (content, "another"))
    with pytest.raises(JarUnavailable, match="another version"):
        load_jar(spark.newSession())
