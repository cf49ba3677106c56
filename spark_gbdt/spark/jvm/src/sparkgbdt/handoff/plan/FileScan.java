package sparkgbdt.handoff.plan;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.Dependency;
import org.apache.spark.OneToOneDependency;
import org.apache.spark.Partition;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.datasources.FilePartition;
import org.apache.spark.storage.StorageLevel;
import sparkgbdt.Scala;

/**
 * Finds the files of a query whose last stage gives the same rows however those files are divided among tasks.
 *
 * <p>Only Spark's own operators that treat each row by itself qualify. A sample, a random number, a limit or an
 * aggregate depends on the partitions, and so may an operator that is not known here.
 */
final class FileScan {
  private static final String PACKAGE = "org.apache.spark.sql.execution.";
  private static final String EXPRESSIONS = "org.apache.spark.sql.catalyst.expressions.";
  private static final List<String> PASSING_RDDS =
      Arrays.asList("org.apache.spark.rdd.MapPartitionsRDD", PACKAGE + "SQLExecutionRDD");

  private FileScan() {}

  /** Returns the partitions of `rdd`, which `plan` has produced, or none if their files must stay as they are. */
  static List<FilePartition> findPartitions(SparkPlan plan, RDD<?> rdd) {
    List<FilePartition> partitions = new ArrayList<>();
    if (treatsRowsSingly(plan) && passesPartitionToScan(rdd)) {
      for (Partition partition : rdd.partitions()) partitions.add((FilePartition) partition);
    }
    return partitions;
  }

  private static boolean treatsRowsSingly(SparkPlan plan) {
    if (!Scala.listOf(plan, "expressions", Expression.class).stream().allMatch(Expression::deterministic)) return false;
    switch (plan.getClass().getName().replace(PACKAGE, "")) {
      case "FileSourceScanExec":
        return true;
      case "adaptive.AdaptiveSparkPlanExec":
        return treatsRowsSingly(getInput(plan, "executedPlan"));
      case "adaptive.ResultQueryStageExec":
        return treatsRowsSingly(getInput(plan, "plan"));
      case "joins.BroadcastHashJoinExec": // every task gets the whole of the other side
        return treatsRowsSingly(getInput(plan, "streamedPlan"));
      case "GenerateExec": // a table function of Hive may hold rows back until the task ends
        return Scala.call(plan, "generator").getClass().getName().startsWith(EXPRESSIONS)
            && treatsRowsSingly(getInput(plan, "child"));
      case "ColumnarToRowExec":
      case "FilterExec":
      case "InputAdapter":
      case "ProjectExec":
      case "WholeStageCodegenExec":
        return treatsRowsSingly(getInput(plan, "child"));
      default:
        return false;
    }
  }

  private static SparkPlan getInput(SparkPlan plan, String name) {
    return (SparkPlan) Scala.call(plan, name);
  }

  /** Returns whether computing any partition passes that same object down to a scan of files, and caches nothing. */
  private static boolean passesPartitionToScan(RDD<?> rdd) {
    if (!rdd.getStorageLevel().equals(StorageLevel.NONE())) return false;
    String name = rdd.getClass().getName();
    List<Object> parents = Scala.listOf(rdd, "dependencies", Object.class); // tasks get them only once they are listed
    if (name.equals(PACKAGE + "datasources.FileScanRDD")) return true;
    return PASSING_RDDS.contains(name)
        && parents.size() == 1
        && parents.get(0) instanceof OneToOneDependency
        && passesPartitionToScan(((Dependency<?>) parents.get(0)).rdd());
  }
}
