package sparkgbdt.scoring.sql;

import java.io.Serializable;
import java.util.function.Function;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.Literal;
import org.apache.spark.sql.catalyst.expressions.RaiseError;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.scoring.BadInput;

/** What a `Call` computes from the row of its arguments. It travels to executors with the plan. */
public final class RowFunction implements Function<InternalRow, Object>, Serializable {
  private static final long serialVersionUID = 1L;

  public final String name;
  final DataType resultType;
  private final String identity; // equal for functions that give equal results, so that Spark can share and cache them
  public final Margins margins; // null if the one argument holds the margins
  public final Output output;

  RowFunction(String name, String identity, Margins margins, Output output) {
    this.name = name;
    this.identity = identity;
    this.margins = margins;
    this.output = output;
    resultType = output.type;
  }

  RowFunction with(Margins otherMargins, Output otherOutput) {
    return new RowFunction(name, identity + (otherMargins == null) + otherOutput.kind, otherMargins, otherOutput);
  }

  @Override
  public Object apply(InternalRow arguments) {
    try {
      return output.compute(margins == null ? arguments.getArray(0).toDoubleArray() : margins.compute(arguments));
    } catch (BadInput error) {
      return raise(error);
    }
  }

  /** Fails as `raise_error` does, whose exception every driver and client knows. */
  public static Object raise(BadInput error) {
    UTF8String message = UTF8String.fromString("spark_gbdt.errors.DataError: " + error.getMessage());
    return new RaiseError(new Literal(message, DataTypes.StringType)).eval(null);
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof RowFunction && ((RowFunction) other).identity.equals(identity);
  }

  @Override
  public int hashCode() {
    return identity.hashCode();
  }
}
