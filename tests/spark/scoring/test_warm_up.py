"""The thread that warms up the scoring code. A task starts it once in a JVM, so the test has a JVM of its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import spark_gbdt

JAR = Path(spark_gbdt.__file__).parent / "spark" / "jvm" / "spark-gbdt.jar"
PROGRAM = """
package sparkgbdt.scoring.sql;

import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.rdd.InputFileBlockHolder;
import org.apache.spark.sql.types.DataType;
import sparkgbdt.scoring.batch.RowLayout;

/** A model's broadcast, which names another input file on the thread that reads it. */
class Renaming extends Broadcast<byte[]> {
  static final RowLayout LAYOUT = new RowLayout(new DataType[0], new int[0], new Output[0]);

  Renaming() { super(0, scala.reflect.ClassTag$.MODULE$.apply(byte[].class)); }
  public void doUnpersist(boolean blocking) {}
  public void doDestroy(boolean blocking) {}

  public byte[] getValue() {
    InputFileBlockHolder.set("made-up", 0, 1);
    System.out.println(InputFileBlockHolder.getInputFilePath());
    throw new IllegalStateException();
  }

  public static void main(String[] arguments) {
    InputFileBlockHolder.set("scanned", 0, 1);
    WarmUp.OF_BATCHES.start(new Margins(new Renaming(), null, null, null).forBatches(LAYOUT));
    WarmUp.OF_BATCHES.await();
    System.out.println(InputFileBlockHolder.getInputFilePath());
  }
}
"""


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_the_warm_up_leaves_the_input_file_of_its_task(tmp_path):
    jars = Path(pytest.importorskip("pyspark").__file__).parent / "jars" / "*"
    path = os.pathsep.join(map(str, (JAR, jars, tmp_path)))
    (tmp_path / "Renaming.java").write_text(PROGRAM)
    subprocess.run(["javac", "-proc:none", "-cp", path, "-d", tmp_path, tmp_path / "Renaming.java"], check=True)
    command = ["java", "-cp", path, "sparkgbdt.scoring.sql.Renaming"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["made-up", "scanned"]
