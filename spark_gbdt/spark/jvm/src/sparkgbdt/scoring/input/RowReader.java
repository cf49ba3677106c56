package sparkgbdt.scoring.input;

import java.util.Arrays;
import java.util.stream.IntStream;
import org.apache.spark.sql.catalyst.InternalRow;
import sparkgbdt.scoring.model.Column;
import sparkgbdt.scoring.model.Model;
import sparkgbdt.scoring.model.Row;

/**
 * Encodes all columns of a row. Numbers that only need rounding to a float, which most features are, take one short
 * loop for each type and bypass their readers.
 */
public final class RowReader {
  private final ColumnReader[] readers;
  private final int[] floats, doubles, ints, longs; // the positions of such columns
  private final int[] features; // by position
  private final Column[] others;

  public RowReader(ColumnReader[] readers, Model model) {
    this.readers = readers;
    Column[] columns = model.columns;
    floats = findPlain(columns, ValueType.FLOAT);
    doubles = findPlain(columns, ValueType.DOUBLE);
    ints = findPlain(columns, ValueType.INT);
    longs = findPlain(columns, ValueType.LONG);
    features = Arrays.stream(columns).mapToInt(column -> column.first).toArray();
    others = Arrays.stream(columns).filter(column -> plainType(column) == null).toArray(Column[]::new);
  }

  public void read(InternalRow row, Row out) {
    for (int at : floats) out.set(features[at], row.isNullAt(at) ? Float.NaN : row.getFloat(at));
    for (int at : doubles) out.set(features[at], row.isNullAt(at) ? Float.NaN : (float) row.getDouble(at));
    for (int at : ints) out.set(features[at], row.isNullAt(at) ? Float.NaN : row.getInt(at));
    for (int at : longs) out.set(features[at], row.isNullAt(at) ? Float.NaN : (float) (double) row.getLong(at));
    for (Column column : others) {
      if (row.isNullAt(column.index)) out.setMissing(column);
      else readers[column.index].read(row, column.index, column, out);
    }
    for (Column column : out.model.timestamps) {
      int at = column.index;
      out.setSeconds(column, row.isNullAt(at) ? Double.NaN : readers[at].readSeconds(row, at));
    }
  }

  private int[] findPlain(Column[] columns, ValueType type) {
    return IntStream.range(0, columns.length).filter(at -> plainType(columns[at]) == type).toArray();
  }

  /** Returns the type of a column that one of the loops reads, or null for any other. */
  private ValueType plainType(Column column) {
    ColumnReader reader = readers[column.index];
    if (!(reader instanceof ValueReader) || !column.features[0].isPlain()) return null;
    ValueType type = ((ValueReader) reader).valueType;
    boolean isWhole = type == ValueType.INT || type == ValueType.LONG;
    return isWhole || type == ValueType.FLOAT || type == ValueType.DOUBLE ? type : null;
  }
}
