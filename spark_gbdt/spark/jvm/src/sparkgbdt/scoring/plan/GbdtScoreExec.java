package sparkgbdt.scoring.plan;

import java.util.Arrays;
import java.util.Collections;
import java.util.Iterator;
import java.util.List;
import java.util.Objects;
import org.apache.spark.api.java.function.FlatMapFunction;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.AttributeSet;
import org.apache.spark.sql.catalyst.expressions.SortOrder;
import org.apache.spark.sql.catalyst.plans.physical.Partitioning;
import org.apache.spark.sql.execution.SparkPlan;
import sparkgbdt.Scala;
import sparkgbdt.scoring.sql.Margins;
import sparkgbdt.scoring.sql.RowFunction;

/**
 * The operator that appends a model's margins to rows that begin with its arguments. A projection must follow it,
 * since other operators expect rows in Spark's binary form.
 */
public final class GbdtScoreExec extends SparkPlan implements PortablePlan {
  private static final long serialVersionUID = 1L;

  private final RowFunction function;
  private final Attribute margins;
  private final SparkPlan child;

  /** Spark also calls this by reflection, with the elements of the product. */
  public GbdtScoreExec(RowFunction function, Attribute margins, SparkPlan child) {
    this.function = function;
    this.margins = margins;
    this.child = child;
  }

  @Override
  public RDD<InternalRow> doExecute() {
    return child.execute().toJavaRDD().mapPartitions(new Score(function.margins.forBatches()), true).rdd();
  }

  private static final class Score implements FlatMapFunction<Iterator<InternalRow>, InternalRow> {
    private static final long serialVersionUID = 1L;

    private final Margins margins;

    Score(Margins margins) {
      this.margins = margins;
    }

    @Override
    public Iterator<InternalRow> call(Iterator<InternalRow> rows) {
      return margins.append(rows);
    }
  }

  @Override
  public scala.collection.immutable.Seq<Attribute> output() {
    List<Attribute> columns = Scala.listOf(child, "output", Attribute.class);
    columns.add(margins);
    return Scala.toSeq(columns);
  }

  @Override
  public AttributeSet producedAttributes() {
    return margins.references();
  }

  @Override
  public Partitioning outputPartitioning() {
    return child.outputPartitioning();
  }

  @Override
  public scala.collection.immutable.Seq<SortOrder> outputOrdering() {
    return Scala.toSeq(Scala.listOf(child, "outputOrdering", SortOrder.class));
  }

  @Override
  @SuppressWarnings("unchecked")
  public scala.collection.Iterator<Object> stringArgs() {
    return ((scala.collection.Iterable<Object>) (Object) Scala.toSeq(Arrays.asList(function.name, margins))).iterator();
  }

  // The rest is what Scala generates for a case class.

  @Override
  public scala.collection.immutable.Seq<SparkPlan> children() {
    return Scala.toSeq(Collections.singletonList(child));
  }

  @Override
  public SparkPlan withNewChildrenInternal(scala.collection.IndexedSeq<SparkPlan> children) {
    return new GbdtScoreExec(function, margins, Scala.toList(children, SparkPlan.class).get(0));
  }

  @Override
  public SparkPlan withNewChildrenInternal(scala.collection.immutable.IndexedSeq<SparkPlan> children) {
    return new GbdtScoreExec(function, margins, Scala.toList(children, SparkPlan.class).get(0));
  }

  @Override
  public int productArity() {
    return 3;
  }

  @Override
  public Object productElement(int index) {
    return index == 0 ? function : index == 1 ? margins : child;
  }

  @Override
  public boolean canEqual(Object other) {
    return other instanceof GbdtScoreExec;
  }

  @Override
  public boolean equals(Object other) {
    if (!canEqual(other)) return false;
    GbdtScoreExec that = (GbdtScoreExec) other;
    return that.function.equals(function) && that.margins.equals(margins) && that.child.equals(child);
  }

  @Override
  public int hashCode() {
    return Objects.hash(function, margins, child);
  }
}
