package sparkgbdt.handoff.plan;

import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;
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
  // These make rows of vectors that are in the host's memory, and leave it to the source to close its batches. They
  // are matched by exact class, because others do neither: the vectors under the RAPIDS Accelerator's are on the GPU.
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
   * <p>Under Comet even a join gives vectors. An adaptive plan shows that only after its earlier stages, so they run.
   */
  public static ColumnarPlan find(SparkPlan plan) {
    if (plan instanceof AdaptiveSparkPlanExec) {
      AdaptiveSparkPlanExec adaptive = (AdaptiveSparkPlanExec) plan;
      return hasComet(adaptive.executedPlan()) ? find(adaptive.finalPhysicalPlan()) : null;
    }
    if (plan instanceof WholeStageCodegenExec) return find(((WholeStageCodegenExec) plan).child());
    if (HOST_TRANSITIONS.contains(plan.getClass().getName())) {
      int[] ordinals = new int[listOutput(plan).size()];
      for (int index = 0; index < ordinals.length; index++) ordinals[index] = index;
      return new ColumnarPlan((SparkPlan) Scala.call(plan, "child"), ordinals);
    }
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

  private static boolean hasComet(SparkPlan plan) {
    return plan.getClass().getName().startsWith(COMET)
        || Scala.listOf(plan, "children", SparkPlan.class).stream().anyMatch(ColumnarPlan::hasComet);
  }

  private static List<ExprId> listOutput(SparkPlan plan) {
    return Scala.listOf(plan, "output", Attribute.class).stream().map(Attribute::exprId).collect(Collectors.toList());
  }
}
