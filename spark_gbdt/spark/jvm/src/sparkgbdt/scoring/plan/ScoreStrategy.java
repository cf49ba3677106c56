package sparkgbdt.scoring.plan;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.expressions.Alias;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.AttributeSet;
import org.apache.spark.sql.catalyst.expressions.AttributeSet$;
import org.apache.spark.sql.catalyst.expressions.Explode;
import org.apache.spark.sql.catalyst.expressions.ExprId;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.Literal;
import org.apache.spark.sql.catalyst.expressions.NamedExpression;
import org.apache.spark.sql.catalyst.plans.logical.Filter;
import org.apache.spark.sql.catalyst.plans.logical.Generate;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.plans.logical.OneRowRelation;
import org.apache.spark.sql.catalyst.plans.logical.Project;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.execution.FilterExec;
import org.apache.spark.sql.execution.PlanLater;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.SparkStrategy;
import sparkgbdt.Scala;
import sparkgbdt.scoring.sql.Call;
import sparkgbdt.scoring.sql.RowFunction;

/**
 * Plans a projection that calls a model for every row as a `GbdtScoreExec`, which scores batches. Other calls stay
 * expressions: those that only some rows may reach, and those of streams, whose rows must not wait for later ones.
 */
public final class ScoreStrategy extends SparkStrategy implements PortableStrategy {
  /** Adds this strategy to a session that does not have it. */
  public static void install(SparkSession session) {
    List<Object> strategies = Scala.listOf(session.experimental(), "extraStrategies", Object.class);
    if (strategies.stream().anyMatch(ScoreStrategy.class::isInstance)) return;
    strategies.add(new ScoreStrategy());
    Scala.call(session.experimental(), "extraStrategies_$eq", Scala.toSeq(strategies));
  }

  /** Plans a projection of this call, to throw a LinkageError if this Spark lacks anything that takes. */
  public static void check(Call call) {
    Object outputs = Scala.toSeq(Collections.singletonList(Results.name(call, "checked")));
    SparkPlan planned = plan(Scala.create(Project.class, outputs, new OneRowRelation()));
    planned.canonicalized();
    planned.outputPartitioning();
  }

  @Override
  public scala.collection.immutable.Seq<SparkPlan> apply(LogicalPlan plan) {
    SparkPlan planned = plan instanceof Project && !plan.isStreaming() ? plan((Project) plan) : null;
    return Scala.toSeq(planned == null ? Collections.emptyList() : Collections.singletonList(planned));
  }

  /**
   * Returns null if there is no call to plan. Spark may have copied that of `transform` into a filter below, which its
   * guard keeps above a `Generate`. No other filter is taken, since a scan may need it.
   */
  private static SparkPlan plan(Project project) {
    List<Expression> outputs = Scala.listOf(project, "projectList", Expression.class);
    LogicalPlan child = project.child();
    if (child instanceof Filter && ((Filter) child).child() instanceof Generate) {
      List<Expression> condition = Arrays.asList(((Filter) child).condition());
      Call call = EagerCalls.find(condition);
      if (call != null) return plan(call, outputs, condition.get(0), ((Filter) child).child());
    }
    Call call = EagerCalls.find(outputs);
    if (call != null) return plan(call, outputs, null, child);
    return child instanceof Project ? planTogether(outputs, (Project) child) : null;
  }

  /** Plans a projection with the one below, if that only adds a call. `transform` gives such a pair for its outputs. */
  private static SparkPlan planTogether(List<Expression> outputs, Project below) {
    List<Expression> added = Scala.listOf(below, "projectList", Expression.class);
    added.removeIf(Attribute.class::isInstance);
    if (added.size() != 1 || !(added.get(0) instanceof Alias) || below.child() instanceof Filter) return null;
    Alias alias = (Alias) added.get(0);
    Attribute result = alias.toAttribute();
    if (!EagerCalls.callsModel(alias.child())) return null;
    if (outputs.stream().anyMatch(output -> output instanceof Attribute && output.semanticEquals(result))) return null;
    outputs.replaceAll(output -> replace(output, result, alias.child()));
    return plan((Call) alias.child(), outputs, null, below.child());
  }

  /** `condition` filters the rows before `outputs` are computed, or is null. */
  private static SparkPlan plan(Call call, List<Expression> outputs, Expression condition, LogicalPlan child) {
    Results results = new Results(call);
    boolean isWhole = condition == null && outputs.stream().allMatch(results::isColumn);
    outputs.replaceAll(isWhole ? results::toColumn : results::replace);
    if (condition != null) condition = results.replace(condition);
    AttributeSet needed = AttributeSet$.MODULE$.apply(Scala.toSeq(outputs));
    if (condition != null) needed = needed.$plus$plus(condition.references());

    List<Attribute> passed = new ArrayList<>(), columns = new ArrayList<>();
    for (Attribute column : Scala.listOf(child, "output", Attribute.class)) {
      if (needed.contains(column)) passed.add(column);
    }
    if (isWhole) {
      for (Expression output : outputs) columns.add((Attribute) output);
    } else {
      columns.addAll(passed);
      columns.addAll(results.columns());
    }
    List<RowFunction> functions = new ArrayList<>();
    for (Attribute column : columns) functions.add(results.functionOf(column));
    SparkPlan input = new PlanLater(selectArguments(call, passed, child));
    SparkPlan scored = new GbdtScoreExec(call.function, Scala.toSeq(columns), functions, input);
    if (condition != null) scored = new FilterExec(condition, scored);
    return isWhole ? scored : Scala.create(ProjectExec.class, Scala.toSeq(outputs), scored);
  }

  /**
   * Returns the projection of the call's arguments, and then of the other columns that pass. The guard of `transform`
   * has done its work once the plan is optimized, and is left out, since it would copy every row.
   */
  private static LogicalPlan selectArguments(Call call, List<Attribute> passed, LogicalPlan child) {
    List<Expression> arguments = Scala.toList(call.children(), Expression.class), columns = new ArrayList<>();
    Set<ExprId> selected = new HashSet<>();
    for (Expression argument : arguments.subList(0, call.function.margins.types.length())) {
      Expression column = argument instanceof Attribute ? argument : Results.name(argument, "gbdt_argument");
      selected.add(((NamedExpression) column).exprId());
      columns.add(column);
    }
    for (Attribute column : passed) {
      if (selected.add(column.exprId())) columns.add(column);
    }
    boolean skips = repeatsOnce(child)
        && AttributeSet$.MODULE$.apply(Scala.toSeq(columns)).subsetOf(((Generate) child).child().outputSet());
    return Scala.create(Project.class, Scala.toSeq(columns), skips ? ((Generate) child).child() : child);
  }

  /** Returns whether a plan explodes a constant array of one element. */
  private static boolean repeatsOnce(LogicalPlan plan) {
    if (!(plan instanceof Generate && ((Generate) plan).generator() instanceof Explode)) return false;
    Expression array = ((Explode) ((Generate) plan).generator()).child();
    Object value = array instanceof Literal ? ((Literal) array).value() : null;
    return value instanceof ArrayData && ((ArrayData) value).numElements() == 1;
  }

  private static Expression replace(Expression value, Attribute column, Expression replacement) {
    if (value instanceof Attribute) return value.semanticEquals(column) ? replacement : value;
    return value.mapChildren(Scala.function(child -> replace(child, column, replacement)));
  }
}
