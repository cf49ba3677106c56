package sparkgbdt.scoring.plan;

import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.apache.spark.sql.catalyst.expressions.Alias;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.ExprId;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.NamedExpression;
import sparkgbdt.Scala;
import sparkgbdt.scoring.sql.Call;
import sparkgbdt.scoring.sql.RowFunction;

/** Turns the uses of one call into columns that a `GbdtScoreExec` computes. */
final class Results {
  private final Call call;
  private final Map<RowFunction, Attribute> shared = new LinkedHashMap<>();
  private final Map<ExprId, RowFunction> functions = new HashMap<>();

  Results(Call call) {
    this.call = call;
  }

  static Alias name(Expression value, String name) {
    Object none = Scala.toSeq(Collections.emptyList());
    return Scala.create(Alias.class, value, name, NamedExpression.newExprId(), none, scala.Option.empty(), none);
  }

  /** Returns whether the operator can give this output of a projection as it is. */
  boolean isColumn(Expression output) {
    return output instanceof Attribute || output instanceof Alias && isResult(((Alias) output).child());
  }

  /** Returns the operator's column for an output that `isColumn`. */
  Expression toColumn(Expression output) {
    return output instanceof Alias ? add((Alias) output) : output;
  }

  /** Returns the expression with `columns` in place of the call's results. */
  Expression replace(Expression value) {
    if (isResult(value)) return share((Call) value);
    if (value.equals(call)) return call.fromMargins(share(call.margins()));
    return value.mapChildren(Scala.function(this::replace));
  }

  List<Attribute> columns() {
    return new ArrayList<>(shared.values());
  }

  /** Returns the function whose output a column is, or null for a column of the input. */
  RowFunction functionOf(Attribute column) {
    return functions.get(column.exprId());
  }

  /** Returns whether this is the call, or an output of `transform` that follows from it, and holds numbers. */
  private boolean isResult(Expression value) {
    if (!(value instanceof Call) || ((Call) value).function.output.isLabel()) return false;
    if (((Call) value).function.margins != null) return value.equals(call);
    return Scala.listOf(value, "children", Expression.class).get(0).equals(call);
  }

  private Attribute share(Call result) {
    return shared.computeIfAbsent(result.function, absent -> add(name(result, result.function.name)));
  }

  private Attribute add(Alias result) {
    functions.put(result.exprId(), ((Call) result.child()).function);
    return result.toAttribute();
  }
}
