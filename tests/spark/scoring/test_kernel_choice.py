"""Which kernels a JVM ends up with. The tests' own Spark runs without the optimizing compiler, and cannot show that."""

import shutil
import subprocess
from pathlib import Path

import pytest

import spark_gbdt

JAR = Path(spark_gbdt.__file__).parent / "spark" / "jvm" / "spark-gbdt.jar"
PROGRAM = """
import sparkgbdt.scoring.slices.KernelChoice;

class Choose {
  public static void main(String[] arguments) throws InterruptedException {
    KernelChoice.noteWork(60_000_000_000L);
    for (Thread thread : Thread.getAllStackTraces().keySet()) {
      if (thread.getName().startsWith("spark-gbdt")) thread.join();
    }
    System.out.print(KernelChoice.fastest().getClass().getSimpleName());
  }
}
"""


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
@pytest.mark.parametrize(
    ("options", "chosen"), [(["--add-modules=jdk.incubator.vector"], "VectorKernels"), ([], "ScalarKernels")]
)
def test_the_vector_kernels_take_over_where_the_jvm_has_them(tmp_path, options, chosen):
    (tmp_path / "Choose.java").write_text(PROGRAM)
    command = ["java", *options, "-cp", JAR, tmp_path / "Choose.java"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == chosen
