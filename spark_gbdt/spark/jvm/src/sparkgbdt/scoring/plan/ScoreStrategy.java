package sparkgbdt.scoring.plan;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.stream.Collectors;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.expressions.Alias;
import org.apache.spark.sql.catalyst.expressions.And;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.AttributeSet;
import org.apache.spark.sql.catalyst.expressions.AttributeSet$;
import org.apache.spark.sql.catalyst.expressions.BinaryExpression;
import org.apache.spark.sql.catalyst.expressions.ConditionalExpression;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.LambdaFunction;
import org.apache.spark.sql.catalyst.expressions.NamedExpression;
import org.apache.spark.sql.catalyst.expressions.Or;
import org.apache.spark.sql.catalyst.expressions.TryEval;
import org.apache.spark.sql.catalyst.plans.logical.Filter;
import org.apache.spark.sql.catalyst.plans.logical.Generate;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.plans.logical.OneRowRelation;
import org.apache.spark.sql.catalyst.plans.logical.Project;
import org.apache.spark.sql.execution.FilterExec;
import org.apache.spark.sql.execution.PlanLater;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.SparkStrategy;
import sparkgbdt.Scala;
import sparkgbdt.scoring.sql.Call;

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
    Object outputs = Scala.toSeq(Collections.singletonList(name(call, "checked")));
    plan(Scala.create(Project.class, outputs, new OneRowRelation())).canonicalized();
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
    Filter filter = project.child() instanceof Filter ? (Filter) project.child() : null;
    Call filtered = filter != null && filter.child() instanceof Generate ? findCall(filter.condition()) : null;
    Call call = filtered != null ? filtered : findCall(outputs);
    if (call == null) return null;

    Attribute margins = name(call.margins(), "gbdt_margins").toAttribute();
    outputs.replaceAll(output -> replace(output, call, margins));
    Expression condition = filtered == null ? null : replace(filter.condition(), call, margins);
    AttributeSet needed = AttributeSet$.MODULE$.apply(Scala.toSeq(outputs));
    if (filtered != null) needed = needed.$plus$plus(condition.references());

    LogicalPlan input = selectArguments(call, needed, filtered == null ? project.child() : filter.child());
    SparkPlan scored = new GbdtScoreExec(call.function, margins, new PlanLater(input));
    if (filtered != null) scored = new FilterExec(condition, scored);
    return Scala.create(ProjectExec.class, Scala.toSeq(outputs), scored);
  }

  /** Returns the projection of the call's arguments, and then of the other columns that are needed. */
  private static LogicalPlan selectArguments(Call call, AttributeSet needed, LogicalPlan child) {
    List<NamedExpression> columns = Scala.toList(call.children(), Expression.class).stream()
        .map(argument -> argument instanceof Attribute ? (Attribute) argument : name(argument, "gbdt_argument"))
        .collect(Collectors.toCollection(ArrayList::new));
    AttributeSet others = needed.$minus$minus(Scala.toSeq(columns));
    for (Attribute column : Scala.listOf(child, "output", Attribute.class)) {
      if (others.contains(column)) columns.add(column);
    }
    return Scala.create(Project.class, Scala.toSeq(columns), child);
  }

  private static Call findCall(List<Expression> expressions) {
    return expressions.stream().map(ScoreStrategy::findCall).filter(call -> call != null).findFirst().orElse(null);
  }

  /** Returns a call of a model that Spark evaluates whenever it does this expression, or null. */
  private static Call findCall(Expression value) {
    if (callsModel(value)) return (Call) value;
    if (!value.exists(Scala.function(ScoreStrategy::callsModel))) return null;
    if (value instanceof And || value instanceof Or) return findCall(((BinaryExpression) value).left());
    if (value instanceof LambdaFunction || value instanceof TryEval) return null;
    String inputs = value instanceof ConditionalExpression ? "alwaysEvaluatedInputs" : "children";
    return findCall(Scala.listOf(value, inputs, Expression.class));
  }

  private static boolean callsModel(Expression value) {
    return value instanceof Call && ((Call) value).function.margins != null && value.deterministic();
  }

  private static Expression replace(Expression value, Call call, Attribute margins) {
    if (value.equals(call)) return call.fromMargins(margins);
    return value.mapChildren(Scala.function(child -> replace(child, call, margins)));
  }

  private static NamedExpression name(Expression value, String name) {
    Object none = Scala.toSeq(Collections.emptyList());
    return Scala.create(Alias.class, value, name, NamedExpression.newExprId(), none, scala.Option.empty(), none);
  }
}
