package sparkgbdt.handoff.arrow;

import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.catalyst.expressions.UnsafeArrayData;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.execution.vectorized.WritableColumnVector;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.unsafe.Platform;

/** Integers, floats, dates and timestamps, whose bits are the same in Spark and in Arrow. */
final class NumberColumn extends Column {
  enum Kind {
    BYTE(1, Platform.BYTE_ARRAY_OFFSET),
    SHORT(2, Platform.SHORT_ARRAY_OFFSET),
    INT(4, Platform.INT_ARRAY_OFFSET),
    LONG(8, Platform.LONG_ARRAY_OFFSET),
    FLOAT(4, Platform.FLOAT_ARRAY_OFFSET),
    DOUBLE(8, Platform.DOUBLE_ARRAY_OFFSET);

    final int width;
    final long arrayAddress;

    Kind(int width, long arrayAddress) {
      this.width = width;
      this.arrayAddress = arrayAddress;
    }
  }

  private final Kind kind;
  private final Bytes values = new Bytes();

  NumberColumn(Kind kind) {
    this.kind = kind;
  }

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    long to = values.extend(kind.width);
    if (kind == Kind.DOUBLE) Platform.putDouble(values.data, to, source.getDouble(ordinal));
    else if (kind == Kind.FLOAT) Platform.putFloat(values.data, to, source.getFloat(ordinal));
    else if (kind == Kind.INT) Platform.putInt(values.data, to, source.getInt(ordinal));
    else if (kind == Kind.LONG) Platform.putLong(values.data, to, source.getLong(ordinal));
    else if (kind == Kind.SHORT) Platform.putShort(values.data, to, source.getShort(ordinal));
    else Platform.putByte(values.data, to, source.getByte(ordinal));
  }

  @Override
  void storeNull() {
    values.extend(kind.width);
  }

  @Override
  void addRows(UnsafeRow[] rows, int count, int ordinal) {
    if (kind.width == 8) addEightBytes(rows, count, ordinal);
    else if (kind.width == 4) addFourBytes(rows, count, ordinal);
    else super.addRows(rows, count, ordinal);
  }

  private void addEightBytes(UnsafeRow[] rows, int count, int ordinal) {
    long to = values.extend(8L * count);
    byte[] data = values.data;
    for (int index = 0; index < count; index++) {
      UnsafeRow row = rows[index];
      if (row.isNullAt(ordinal)) nulls.set(length + index);
      Platform.putLong(data, to + 8L * index, row.getLong(ordinal));
    }
    length += count;
  }

  private void addFourBytes(UnsafeRow[] rows, int count, int ordinal) {
    long to = values.extend(4L * count);
    byte[] data = values.data;
    for (int index = 0; index < count; index++) {
      UnsafeRow row = rows[index];
      if (row.isNullAt(ordinal)) nulls.set(length + index);
      Platform.putInt(data, to + 4L * index, row.getInt(ordinal));
    }
    length += count;
  }

  @Override
  void addArray(ArrayData array) {
    if (!(array instanceof UnsafeArrayData)) {
      super.addArray(array);
      return;
    }
    UnsafeArrayData packed = (UnsafeArrayData) array;
    int count = packed.numElements();
    long start = packed.getBaseOffset() + UnsafeArrayData.calculateHeaderPortionInBytes(count);
    values.add(packed.getBaseObject(), start, (long) kind.width * count);
    for (int index = 0; index < count; index++) {
      if (packed.isNullAt(index)) nulls.set(length + index);
    }
    length += count;
  }

  @Override
  void addVector(ColumnVector vector, int first, int count) {
    // Some releases' bulk getters ignore a dictionary, and other sources' may not expect a null.
    if (!(vector instanceof WritableColumnVector) || ((WritableColumnVector) vector).hasDictionary()) {
      super.addVector(vector, first, count);
      return;
    }
    values.add(copyValues(vector, first, count), kind.arrayAddress, (long) kind.width * count);
    if (vector.hasNull()) {
      for (int index = 0; index < count; index++) {
        if (vector.isNullAt(first + index)) nulls.set(length + index);
      }
    }
    length += count;
  }

  private Object copyValues(ColumnVector vector, int first, int count) {
    if (kind == Kind.DOUBLE) return vector.getDoubles(first, count);
    if (kind == Kind.FLOAT) return vector.getFloats(first, count);
    if (kind == Kind.INT) return vector.getInts(first, count);
    if (kind == Kind.LONG) return vector.getLongs(first, count);
    return kind == Kind.SHORT ? vector.getShorts(first, count) : vector.getBytes(first, count);
  }

  @Override
  void describeValues(Message message) {
    message.addBuffer(values.view());
  }

  @Override
  void clearValues() {
    values.size = 0;
  }

  @Override
  long countBytes() {
    return values.size;
  }
}
