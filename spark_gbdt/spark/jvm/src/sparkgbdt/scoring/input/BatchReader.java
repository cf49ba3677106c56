package sparkgbdt.scoring.input;

import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.model.Batch;
import sparkgbdt.scoring.model.Column;
import sparkgbdt.scoring.model.Feature;

/**
 * Encodes a batch of rows one column at a time, to the bits that a `RowReader` gives. Each loop is a method of a few
 * lines, which the JIT compiles early and quickly.
 */
public final class BatchReader {
  private static final int MAX_CACHED = 1 << 12, MAX_CACHED_IN_ALL = 1 << 16; // strings of a column, and of a task

  private final ColumnReader[] readers;
  private final Batch batch;
  private final TextCache[] caches; // by column, or null

  public BatchReader(ColumnReader[] readers, Batch batch) {
    this.readers = readers;
    this.batch = batch;
    caches = new TextCache[readers.length];
    int texts = 0;
    for (ColumnReader reader : readers) texts += isText(reader) ? 1 : 0;
    for (Column column : batch.row.model.columns) {
      if (!isText(readers[column.index])) continue;
      int size = Integer.highestOneBit(Math.min(MAX_CACHED, MAX_CACHED_IN_ALL / texts + 1));
      caches[column.index] = new TextCache((ValueReader) readers[column.index], column.features[0], size);
    }
  }

  /** Sets the batch's features. It may throw the error of any bad row, and not only of the first. */
  public void read(BinaryRows rows) {
    for (Column column : batch.row.model.columns) {
      ColumnReader reader = readers[column.index];
      if (reader instanceof ValueReader) readValues(rows, (ValueReader) reader, column, batch.features[column.first]);
      else readSlots(rows, reader, column);
    }
    for (Column column : batch.row.model.timestamps) readSeconds(rows, column.index, batch.seconds[column.first]);
  }

  private void readSeconds(BinaryRows rows, int field, double[] out) {
    for (int row = 0; row < rows.count; row++) {
      out[row] = rows.isNull(row, field) ? Double.NaN : readers[field].readSeconds(rows.get(row), field);
    }
  }

  private void readValues(BinaryRows rows, ValueReader reader, Column column, float[] out) {
    int field = column.index;
    ValueType plain = column.features[0].isPlain() ? reader.valueType : null;
    DecimalType decimal = plain == ValueType.DECIMAL ? (DecimalType) reader.type : null;
    if (caches[field] != null) caches[field].read(rows, field, out);
    else if (plain == ValueType.FLOAT) readFloats(rows, field, out);
    else if (plain == ValueType.DOUBLE) readDoubles(rows, field, out);
    else if (plain == ValueType.INT) readInts(rows, field, out);
    else if (plain == ValueType.LONG) readLongs(rows, field, out);
    else if (decimal != null && fitsWord(decimal)) readDecimals(rows, field, decimal.scale(), out);
    else readOthers(rows, field, reader, column.features[0], out);
  }

  private static void readFloats(BinaryRows rows, int field, float[] out) {
    for (int row = 0; row < rows.count; row++) {
      float value = Platform.getFloat(rows.words, BinaryRows.offsetOf(rows.find(row, field)));
      out[row] = rows.isNull(row, field) ? Float.NaN : value;
    }
  }

  private static void readDoubles(BinaryRows rows, int field, float[] out) {
    for (int row = 0; row < rows.count; row++) {
      double value = Double.longBitsToDouble(rows.words[rows.find(row, field)]);
      out[row] = rows.isNull(row, field) ? Float.NaN : (float) value;
    }
  }

  private static void readInts(BinaryRows rows, int field, float[] out) {
    for (int row = 0; row < rows.count; row++) {
      int value = Platform.getInt(rows.words, BinaryRows.offsetOf(rows.find(row, field)));
      out[row] = rows.isNull(row, field) ? Float.NaN : value;
    }
  }

  private static void readLongs(BinaryRows rows, int field, float[] out) {
    for (int row = 0; row < rows.count; row++) {
      out[row] = rows.isNull(row, field) ? Float.NaN : (float) (double) rows.words[rows.find(row, field)];
    }
  }

  private static void readDecimals(BinaryRows rows, int field, int scale, float[] out) {
    for (int row = 0; row < rows.count; row++) {
      long unscaled = rows.words[rows.find(row, field)];
      out[row] = rows.isNull(row, field) ? Float.NaN : (float) Feature.toDouble(unscaled, scale);
    }
  }

  private static void readOthers(BinaryRows rows, int field, ValueReader reader, Feature feature, float[] out) {
    for (int row = 0; row < rows.count; row++) {
      out[row] = rows.isNull(row, field) ? Float.NaN : reader.encode(rows.get(row), field, feature);
    }
  }

  /** Reads a Vector, an array or a column without values, by way of the batch's `Row`. */
  private void readSlots(BinaryRows rows, ColumnReader reader, Column column) {
    for (int row = 0; row < rows.count; row++) {
      if (rows.isNull(row, column.index)) batch.row.setMissing(column);
      else reader.read(rows.get(row), column.index, column, batch.row);
      batch.take(column, row);
    }
  }

  private static boolean isText(ColumnReader reader) {
    return reader instanceof ValueReader && ((ValueReader) reader).valueType == ValueType.STRING;
  }

  private static boolean fitsWord(DecimalType type) {
    return type.precision() <= Decimal.MAX_LONG_DIGITS() && type.scale() >= 0;
  }
}
