package sparkgbdt.scoring.plan;

import java.util.Collections;
import java.util.List;
import java.util.function.Function;
import java.util.function.Predicate;
import org.apache.spark.sql.catalyst.expressions.And;
import org.apache.spark.sql.catalyst.expressions.BinaryOperator;
import org.apache.spark.sql.catalyst.expressions.ConditionalExpression;
import org.apache.spark.sql.catalyst.expressions.CreateArray;
import org.apache.spark.sql.catalyst.expressions.CreateNamedStruct;
import org.apache.spark.sql.catalyst.expressions.DivModLike;
import org.apache.spark.sql.catalyst.expressions.EqualNullSafe;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.Greatest;
import org.apache.spark.sql.catalyst.expressions.If;
import org.apache.spark.sql.catalyst.expressions.IsNull;
import org.apache.spark.sql.catalyst.expressions.LambdaFunction;
import org.apache.spark.sql.catalyst.expressions.Least;
import org.apache.spark.sql.catalyst.expressions.Literal;
import org.apache.spark.sql.catalyst.expressions.Or;
import org.apache.spark.sql.catalyst.expressions.Pmod;
import org.apache.spark.sql.catalyst.expressions.TryEval;
import sparkgbdt.Scala;
import sparkgbdt.scoring.sql.Call;

/**
 * Finds a call of a model that may be scored ahead for every row. A call can refuse a row, so a function must not get
 * those for which Spark would skip it. `transform` is asked for all rows, so only a condition holds back its call.
 */
final class EagerCalls {
  private EagerCalls() {}

  /** Returns such a call among these expressions, or null. It may rewrite one of them to have one. */
  static Call find(List<Expression> expressions) {
    Expression call = find(expressions, EagerCalls::callsModel, EagerCalls::listEvaluated);
    if (call == null) call = find(expressions, EagerCalls::callsTransform, EagerCalls::listUnconditional);
    if (call != null) return (Call) call;
    BinaryOperator operator = (BinaryOperator) find(expressions, EagerCalls::skipsCall, EagerCalls::listEvaluated);
    if (operator == null) return null;

    // In `z + model(x)`, the model gets nulls where z is null. It takes those, and its result is not used there.
    Expression isSkipped = new IsNull(operator.left()), given = operator.right();
    Expression safe = given.mapChildren(Scala.function(x -> new If(isSkipped, new Literal(null, x.dataType()), x)));
    Expression rewritten = operator.mapChildren(Scala.function(operand -> operand == given ? safe : operand));
    expressions.replaceAll(value -> replace(value, operator, rewritten));
    return (Call) safe;
  }

  static boolean callsModel(Expression value) {
    return value instanceof Call && ((Call) value).function.margins != null && value.deterministic();
  }

  private static Expression replace(Expression value, Expression old, Expression replacement) {
    return value == old ? replacement : value.mapChildren(Scala.function(child -> replace(child, old, replacement)));
  }

  private static Expression find(
      List<Expression> expressions, Predicate<Expression> isWanted, Function<Expression, List<Expression>> descend) {
    for (Expression value : expressions) {
      if (isWanted.test(value)) return value;
      if (!value.exists(Scala.function(EagerCalls::callsModel))) continue;
      Expression found = find(descend.apply(value), isWanted, descend);
      if (found != null) return found;
    }
    return null;
  }

  /** Only that call has an argument that the model does not read, its guard. */
  private static boolean callsTransform(Expression value) {
    return callsModel(value) && listChildren(value).size() > ((Call) value).function.margins.types.length();
  }

  /**
   * Returns whether this skips a call just where its left operand is null. An offset would have to be a number, and a
   * model in the left operand would be called again for each argument.
   */
  private static boolean skipsCall(Expression value) {
    if (!isOperator(value) || !value.deterministic() || !callsModel(((BinaryOperator) value).right())) return false;
    if (((BinaryOperator) value).left().exists(Scala.function(EagerCalls::callsModel))) return false;
    return !((Call) ((BinaryOperator) value).right()).function.margins.hasOffset();
  }

  private static List<Expression> listUnconditional(Expression value) {
    if (value instanceof LambdaFunction || value instanceof TryEval) return Collections.emptyList();
    if (value instanceof ConditionalExpression) return Scala.listOf(value, "alwaysEvaluatedInputs", Expression.class);
    return value instanceof And || value instanceof Or ? listChildren(value).subList(0, 1) : listChildren(value);
  }

  /** Returns the children that Spark never skips. Most expressions skip the later ones after a null. */
  private static List<Expression> listEvaluated(Expression value) {
    List<Expression> children = listUnconditional(value);
    if (value instanceof DivModLike || value instanceof Pmod) { // the divisor comes first
      return children.get(1) instanceof Literal ? children : children.subList(1, 2);
    }
    boolean takesAll = value instanceof CreateNamedStruct || value instanceof CreateArray || value instanceof Greatest
        || value instanceof Least || value instanceof EqualNullSafe || isOperator(value) && !children.get(0).nullable();
    return takesAll || children.isEmpty() ? children : children.subList(0, 1);
  }

  private static boolean isOperator(Expression value) {
    return value instanceof BinaryOperator && !(value instanceof And || value instanceof Or);
  }

  private static List<Expression> listChildren(Expression value) {
    return Scala.listOf(value, "children", Expression.class);
  }
}
