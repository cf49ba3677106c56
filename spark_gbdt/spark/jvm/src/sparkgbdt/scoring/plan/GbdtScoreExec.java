package sparkgbdt.scoring.plan;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.apache.spark.api.java.function.FlatMapFunction;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.AttributeSet;
import org.apache.spark.sql.catalyst.expressions.AttributeSet$;
import org.apache.spark.sql.catalyst.expressions.ExprId;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.SortOrder;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.plans.physical.Partitioning;
import org.apache.spark.sql.catalyst.trees.TreeNodeTag;
import org.apache.spark.sql.execution.PlanLater;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.types.DataType;
import sparkgbdt.Scala;
import sparkgbdt.scoring.batch.RowLayout;
import sparkgbdt.scoring.sql.Margins;
import sparkgbdt.scoring.sql.Output;
import sparkgbdt.scoring.sql.RowFunction;

/**
 * The operator that scores rows which begin with a model's arguments. Each of its columns is a column of the input or
 * an output of the model.
 */
public final class GbdtScoreExec extends SparkPlan implements PortablePlan {
  private static final long serialVersionUID = 1L;
  private static final TreeNodeTag<LogicalPlan> LOGICAL_LINK = SparkPlan.LOGICAL_PLAN_TAG();

  private final RowFunction function;
  private final scala.collection.immutable.List<Attribute> columns;
  private final List<RowFunction> results; // by column: the function whose output it is, or null
  private final SparkPlan child;

  /** Spark also calls this by reflection, with the elements of the product. */
  public GbdtScoreExec(RowFunction function, scala.collection.immutable.List<Attribute> columns,
      List<RowFunction> results, SparkPlan child) {
    this.function = function;
    this.columns = columns;
    this.results = results;
    this.child = child;
  }

  @Override
  public RDD<InternalRow> doExecute() {
    return child.execute().toJavaRDD().mapPartitions(new Score(prepareMargins()), true).rdd();
  }

  private Margins prepareMargins() {
    List<Attribute> inputs = Scala.listOf(child, "output", Attribute.class);
    Map<ExprId, Integer> fields = new HashMap<>();
    for (int field = 0; field < inputs.size(); field++) fields.put(inputs.get(field).exprId(), field);
    List<Attribute> given = Scala.toList(columns, Attribute.class);
    int[] sources = new int[given.size()];
    Arrays.setAll(sources, at -> results.get(at) == null ? fields.get(given.get(at).exprId()) : -1);
    Output[] outputs = results.stream().map(result -> result == null ? null : result.output).toArray(Output[]::new);
    DataType[] types = inputs.stream().map(Attribute::dataType).toArray(DataType[]::new);
    return function.margins.forBatches(new RowLayout(types, sources, outputs));
  }

  private static final class Score implements FlatMapFunction<Iterator<InternalRow>, InternalRow> {
    private static final long serialVersionUID = 1L;

    private final Margins margins;

    Score(Margins margins) {
      this.margins = margins;
    }

    @Override
    public Iterator<InternalRow> call(Iterator<InternalRow> rows) {
      return margins.score(rows);
    }
  }

  @Override
  public scala.collection.immutable.Seq<Attribute> output() {
    return columns;
  }

  @Override
  public AttributeSet producedAttributes() {
    return AttributeSet$.MODULE$.apply(selectColumns(true));
  }

  @Override
  public Partitioning outputPartitioning() {
    return projectInput().outputPartitioning();
  }

  @Override
  public scala.collection.immutable.Seq<SortOrder> outputOrdering() {
    return Scala.toSeq(Scala.listOf(projectInput(), "outputOrdering", SortOrder.class));
  }

  /** Returns a projection of the columns that pass, which knows what is left of the input's partitioning and order. */
  private SparkPlan projectInput() {
    return Scala.create(ProjectExec.class, selectColumns(false), child);
  }

  private scala.collection.immutable.List<Expression> selectColumns(boolean areResults) {
    List<Expression> all = Scala.toList(columns, Expression.class), selected = new ArrayList<>();
    for (int at = 0; at < all.size(); at++) {
      if (results.get(at) != null == areResults) selected.add(all.get(at));
    }
    return Scala.toSeq(selected);
  }

  @Override
  @SuppressWarnings("unchecked")
  public scala.collection.Iterator<Object> stringArgs() {
    return ((scala.collection.Iterable<Object>) (Object) Scala.toSeq(Arrays.asList(function.name, columns))).iterator();
  }

  /**
   * The input is planned from a projection that the query does not have, so it is made to inherit this operator's link
   * to the query instead. Adaptive execution follows that link to record a finished stage, such as the scan of a cached
   * table, and would otherwise plan and run that stage again without end.
   */
  private SparkPlan withChild(SparkPlan input) {
    if (child instanceof PlanLater) input.unsetTagValue(LOGICAL_LINK);
    return new GbdtScoreExec(function, columns, results, input);
  }

  // The rest is what Scala generates for a case class.

  @Override
  public scala.collection.immutable.Seq<SparkPlan> children() {
    return Scala.toSeq(Collections.singletonList(child));
  }

  @Override
  public SparkPlan withNewChildrenInternal(scala.collection.IndexedSeq<SparkPlan> children) {
    return withChild(Scala.toList(children, SparkPlan.class).get(0));
  }

  @Override
  public SparkPlan withNewChildrenInternal(scala.collection.immutable.IndexedSeq<SparkPlan> children) {
    return withChild(Scala.toList(children, SparkPlan.class).get(0));
  }

  @Override
  public int productArity() {
    return 4;
  }

  @Override
  public Object productElement(int index) {
    return index == 0 ? function : index == 1 ? columns : index == 2 ? results : child;
  }

  @Override
  public boolean canEqual(Object other) {
    return other instanceof GbdtScoreExec;
  }

  @Override
  public boolean equals(Object other) {
    if (!canEqual(other)) return false;
    GbdtScoreExec that = (GbdtScoreExec) other;
    return that.function.equals(function) && that.columns.equals(columns) && that.results.equals(results)
        && that.child.equals(child);
  }

  @Override
  public int hashCode() {
    return Objects.hash(function, columns, results, child);
  }
}
