package sparkgbdt.handoff.arrow;

import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.catalyst.expressions.UnsafeArrayData;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.execution.vectorized.WritableColumnVector;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.handoff.buffers.Slab;

/** Integers, floats, dates and timestamps, whose bits are the same in Spark and in Arrow. */
final class NumberColumn extends FixedWidthColumn {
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

  NumberColumn(Kind kind, Slab slab) {
    super(kind.width, slab);
    this.kind = kind;
  }

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    long to = values.extend(width);
    if (kind == Kind.DOUBLE) Platform.putDouble(values.data, to, source.getDouble(ordinal));
    else if (kind == Kind.FLOAT) Platform.putFloat(values.data, to, source.getFloat(ordinal));
    else if (kind == Kind.INT) Platform.putInt(values.data, to, source.getInt(ordinal));
    else if (kind == Kind.LONG) Platform.putLong(values.data, to, source.getLong(ordinal));
    else if (kind == Kind.SHORT) Platform.putShort(values.data, to, source.getShort(ordinal));
    else Platform.putByte(values.data, to, source.getByte(ordinal));
  }

  @Override
  void addRows(Tile tile, int ordinal) {
    if (width < 4) {
      super.addRows(tile, ordinal);
      return;
    }
    if (width == 8) values.add(tile.readLongs(ordinal), Platform.LONG_ARRAY_OFFSET, 8L * tile.count);
    else values.add(tile.readInts(ordinal), Platform.INT_ARRAY_OFFSET, 4L * tile.count);
    countRows(tile, ordinal);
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
    values.add(packed.getBaseObject(), start, (long) width * count);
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
    values.add(copyValues(vector, first, count), kind.arrayAddress, (long) width * count);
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
}
