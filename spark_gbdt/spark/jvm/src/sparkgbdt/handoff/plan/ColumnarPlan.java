package sparkgbdt.handoff.plan;

import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.spark.sql.catalyst.expressions.Alias;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.ExprId;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.WholeStageCodegenExec;
import org.apache.spark.sql.execution.adaptive.AdaptiveSparkPlanExec;
import sparkgbdt.Scala;

/** The part of a plan that gives vectors, if the rest only makes rows of them, and picks or renames columns. */
public final class ColumnarPlan {
  private static final String COMET = "org.apache.spark.sql.comet.";
  private static final String RAPIDS = "com.nvidia.spark.rapids.";
  // These make rows of vectors that are in the host's memory, and leave it to the source to close its batches. They
  // are matched by exact class, because others may do neither.
  private static final List<String> HOST_TRANSITIONS = Arrays.asList(
      "org.apache.spark.sql.execution.ColumnarToRowExec",
      COMET + "CometColumnarToRowExec",
      COMET + "CometNativeColumnarToRowExec");

  public final SparkPlan source;
  public final int[] ordinals; // for each column of the whole plan, its vector in the source's batches

  private ColumnarPlan(SparkPlan source, int[] ordinals) {
    this.source = source;
    this.ordinals = ordinals;
  }

  /**
   * Returns the columnar part of a plan, or null if the plan computes anything on rows.
   *
   * <p>Under Comet and the RAPIDS Accelerator even a join gives vectors. An adaptive plan shows that only after its
   * earlier stages, so they run.
   */
  public static ColumnarPlan find(SparkPlan plan) {
    if (plan instanceof AdaptiveSparkPlanExec) {
      AdaptiveSparkPlanExec adaptive = (AdaptiveSparkPlanExec) plan;
      return hasRapids(plan) || hasComet(adaptive.executedPlan()) ? find(adaptive.finalPhysicalPlan()) : null;
    }
    if (plan instanceof WholeStageCodegenExec) return find(((WholeStageCodegenExec) plan).child());
    String name = plan.getClass().getName();
    if (HOST_TRANSITIONS.contains(name)) return takeAll((SparkPlan) Scala.call(plan, "child"));
    if (name.equals(RAPIDS + "GpuColumnarToRowExec")) return takeAll(copyToHost(plan));
    if (!(plan instanceof ProjectExec)) return null;
    SparkPlan child = ((ProjectExec) plan).child();
    ColumnarPlan below = find(child);
    if (below == null) return null;
    List<ExprId> inputs = listOutput(child);
    List<Object> outputs = Scala.listOf(plan, "projectList", Object.class);
    int[] ordinals = new int[outputs.size()];
    for (int index = 0; index < ordinals.length; index++) {
      Object value = outputs.get(index) instanceof Alias ? ((Alias) outputs.get(index)).child() : outputs.get(index);
      if (!(value instanceof Attribute)) return null;
      ordinals[index] = below.ordinals[inputs.indexOf(((Attribute) value).exprId())];
    }
    return new ColumnarPlan(below.source, ordinals);
  }

  private static ColumnarPlan takeAll(SparkPlan source) {
    return new ColumnarPlan(source, IntStream.range(0, listOutput(source).size()).toArray());
  }

  /** Puts the Accelerator's own copy to the host in the place of its transition to rows. That closes all batches. */
  private static SparkPlan copyToHost(SparkPlan transition) {
    try {
      // The Accelerator keeps its operators in a class loader of its own.
      Class<?> copy = Class.forName(RAPIDS + "GpuBringBackToHost", true, transition.getClass().getClassLoader());
      return (SparkPlan) Scala.create(copy, Scala.call(transition, "child"));
    } catch (ClassNotFoundException error) {
      throw new NoClassDefFoundError(error.getMessage());
    }
  }

  /** The Accelerator replaces a stage's operators only when it is about to run, so the plan does not show it yet. */
  private static boolean hasRapids(SparkPlan plan) {
    return plan.sparkContext().conf().get("spark.plugins", "").contains("com.nvidia.spark.SQLPlugin");
  }

  private static boolean hasComet(SparkPlan plan) {
    return plan.getClass().getName().startsWith(COMET)
        || Scala.listOf(plan, "children", SparkPlan.class).stream().anyMatch(ColumnarPlan::hasComet);
  }

  private static List<ExprId> listOutput(SparkPlan plan) {
    return Scala.listOf(plan, "output", Attribute.class).stream().map(Attribute::exprId).collect(Collectors.toList());
  }
}
