package sparkgbdt.scoring.sql;

import java.time.ZoneId;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.util.DateTimeUtils;
import org.apache.spark.sql.internal.SQLConf;
import scala.runtime.AbstractFunction1;
import sparkgbdt.Scala;
import sparkgbdt.scoring.input.ColumnReader;
import sparkgbdt.scoring.input.OffsetReader;

/**
 * A model as an entry of a session's function registry. It checks a call's arguments and builds its expression.
 *
 * <p>A function that a user has registered takes the model's columns and gives one output. That of `transform` takes
 * the name of an output first. It gives "margins" from the columns, and each other output from those margins, so Spark
 * walks the trees once and drops the outputs that a query does not use.
 */
final class CallBuilder extends AbstractFunction1<Object, Expression> {
  private final String name, output, digest;
  private final Signature signature;
  private final Broadcast<byte[]> model;

  /** `output` is "" for `transform`. `digest` is that of the signature and the model. */
  CallBuilder(String name, String output, String digest, Signature signature, Broadcast<byte[]> model) {
    this.name = name;
    this.output = output;
    this.digest = digest;
    this.signature = signature;
    this.model = model;
  }

  @Override
  public Expression apply(Object sequence) {
    List<Expression> given = Scala.toList(sequence, Expression.class);
    if (output.isEmpty()) {
      String step = given.remove(0).eval(null).toString();
      if (step.equals("margins")) return score("gbdt_margins", given, signature.slotOrders, new Output());
      Output result = new Output(step, signature, true);
      return new Call(new RowFunction("gbdt_" + step, digest + step, null, result), Scala.toSeq(given));
    }
    List<Expression> columns = new Arguments(name, signature).match(given);
    int[][] orders = new int[signature.columns.length][];
    Arrays.setAll(orders, column -> signature.metadata[column].match(columns.get(column)));
    return score(name, columns, orders, new Output(output, signature, false));
  }

  private Call score(String shownName, List<Expression> columns, int[][] orders, Output result) {
    ZoneId zone = DateTimeUtils.getZoneId(SQLConf.get().sessionLocalTimeZone());
    ColumnReader[] readers = new ColumnReader[signature.columns.length];
    Arrays.setAll(readers, i -> ColumnReader.of(signature.columns[i], columns.get(i).dataType(), orders[i], zone));
    OffsetReader offset = null;
    if (!signature.offset.isEmpty()) {
      offset = new OffsetReader(signature.offset, columns.get(readers.length).dataType());
    }
    String identity = digest + result.kind + zone + (output.isEmpty() ? "" : Arrays.deepToString(orders));
    List<Expression> read = columns.subList(0, readers.length + (offset == null ? 0 : 1)); // without any guard
    Margins margins = new Margins(model, Call.typesOf(read), readers, offset);
    return new Call(new RowFunction(shownName, identity, margins, result), Scala.toSeq(columns));
  }
}
