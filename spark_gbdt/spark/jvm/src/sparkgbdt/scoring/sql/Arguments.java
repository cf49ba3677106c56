package sparkgbdt.scoring.sql;

import java.util.Arrays;
import java.util.List;
import org.apache.spark.sql.catalyst.expressions.CreateNamedStruct;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.GetStructField;
import org.apache.spark.sql.catalyst.expressions.NamedArgumentExpression;
import org.apache.spark.sql.internal.SQLConf;
import org.apache.spark.sql.types.StructType;
import scala.Option;
import sparkgbdt.Scala;
import sparkgbdt.scoring.BadInput;
import sparkgbdt.scoring.input.ColumnReader;

/** Matches the arguments of a call in SQL with a model's columns: by position, by name, or as a struct's fields. */
final class Arguments {
  private static final int MAX_LISTED = 30;

  private final String function;
  private final Signature signature;
  private final boolean isCaseSensitive = SQLConf.get().caseSensitiveAnalysis();

  Arguments(String function, Signature signature) {
    this.function = function;
    this.signature = signature;
  }

  /** Returns an expression for each of the signature's names. */
  List<Expression> match(List<Expression> given) {
    Expression[] matched = new Expression[signature.names.length];
    if (given.size() == 1 && !(given.get(0) instanceof NamedArgumentExpression) && isStruct(given.get(0))) {
      for (int i = 0; i < matched.length; i++) matched[i] = findField(given.get(0), i);
      return Arrays.asList(matched);
    }
    if (given.size() != matched.length) throw refuse("got " + given.size() + " argument(s)");
    for (int i = 0; i < matched.length; i++) {
      Expression argument = given.get(i);
      int place = i;
      if (argument instanceof NamedArgumentExpression) {
        String name = ((NamedArgumentExpression) argument).key();
        place = find(signature.names, name);
        if (place < 0) throw refuse("got an argument named " + BadInput.show(name));
        argument = ((NamedArgumentExpression) argument).value();
      }
      if (matched[place] != null) throw refuse("got " + BadInput.show(signature.names[place]) + " twice");
      matched[place] = argument;
    }
    return Arrays.asList(matched);
  }

  /** A field of exactly the parameter's name comes first, and then the nested field at the path that it spells. */
  private Expression findField(Expression struct, int parameter) {
    Expression found = descend(struct, new String[] {signature.names[parameter]});
    if (found == null && signature.paths[parameter].length > 0) found = descend(struct, signature.paths[parameter]);
    if (found == null) throw refuse("got a struct without the field " + BadInput.show(signature.names[parameter]));
    return found;
  }

  private Expression descend(Expression value, String[] path) {
    for (String part : path) {
      int ordinal = isStruct(value) ? find(((StructType) value.dataType()).fieldNames(), part) : -1;
      if (ordinal < 0) return null;
      value = getField(value, ordinal, part);
    }
    return value;
  }

  /** Takes a member out of `struct(...)` itself, or the plan would hold that whole struct once for each column. */
  private static Expression getField(Expression struct, int ordinal, String name) {
    if (struct instanceof CreateNamedStruct) return Scala.listOf(struct, "valExprs", Expression.class).get(ordinal);
    return new GetStructField(struct, ordinal, Option.apply(name));
  }

  /** Returns the position of a name, or -1. */
  private int find(String[] names, String name) {
    int found = -1;
    for (int i = 0; i < names.length; i++) {
      if (!(isCaseSensitive ? names[i].equals(name) : names[i].equalsIgnoreCase(name))) continue;
      if (found >= 0) throw refuse("got the ambiguous name " + BadInput.show(name));
      found = i;
    }
    return found;
  }

  private static boolean isStruct(Expression value) {
    return value.dataType() instanceof StructType && !ColumnReader.isVector(value.dataType());
  }

  private BadInput refuse(String finding) {
    int count = signature.names.length;
    String names = String.join(", ", Arrays.copyOf(signature.names, Math.min(MAX_LISTED, count)));
    return new BadInput("The function " + BadInput.show(function) + " " + finding + ". It takes " + count
        + " column(s), (" + names + (count > MAX_LISTED ? ", ..." : "") + "), or one struct with those fields.");
  }
}
