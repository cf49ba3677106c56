package sparkgbdt.handoff.arrow;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.BitSet;
import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.sql.types.StringType;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.types.UserDefinedType;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarArray;
import sparkgbdt.handoff.buffers.Slab;

/**
 * Collects the values of one column in Arrow's layout.
 *
 * <p>The common types override the methods that add many values, so that their loops make no virtual call.
 */
abstract class Column {
  final BitSet nulls = new BitSet();
  int length;

  /** Returns the column for a type. `driver/hand_off.py` lists the same types. */
  static Column of(DataType type, Slab slab) {
    if (type instanceof UserDefinedType) return of(((UserDefinedType<?>) type).sqlType(), slab);
    if (type instanceof StructType) return new StructColumn((StructType) type, slab);
    if (type instanceof ArrayType) return new ListColumn(of(((ArrayType) type).elementType(), slab));
    if (type instanceof DecimalType) return new DecimalColumn((DecimalType) type, slab);
    if (type instanceof StringType) return new StringColumn();
    switch (type.typeName().split("\\(")[0]) {
      case "char": // before Spark 4.0, these two are not kinds of StringType
      case "varchar":
        return new StringColumn();
      case "void":
        return new NullColumn();
      case "boolean":
        return new BooleanColumn();
      case "byte":
        return new NumberColumn(NumberColumn.Kind.BYTE, slab);
      case "short":
        return new NumberColumn(NumberColumn.Kind.SHORT, slab);
      case "integer":
      case "date":
        return new NumberColumn(NumberColumn.Kind.INT, slab);
      case "long":
      case "timestamp":
      case "timestamp_ntz":
        return new NumberColumn(NumberColumn.Kind.LONG, slab);
      case "float":
        return new NumberColumn(NumberColumn.Kind.FLOAT, slab);
      case "double":
        return new NumberColumn(NumberColumn.Kind.DOUBLE, slab);
      default:
        throw new IllegalArgumentException("The hand-off has no column for the type " + type.simpleString() + ".");
    }
  }

  /** Stores a value that is not null, as number `length`. */
  abstract void storeValue(SpecializedGetters source, int ordinal);

  /** Stores what Arrow wants in the place of a null. */
  abstract void storeNull();

  /** Adds the buffers that follow the validity bits, and then the children. */
  abstract void describeValues(Message message);

  abstract void clearValues();

  abstract long countBytes();

  final void add(SpecializedGetters source, int ordinal) {
    if (source.isNullAt(ordinal)) {
      addNull();
    } else {
      storeValue(source, ordinal);
      length++;
    }
  }

  final void addNull() {
    storeNull();
    nulls.set(length++);
  }

  /** Adds field `ordinal` of a tile's rows. */
  void addRows(Tile tile, int ordinal) {
    for (int row = 0; row < tile.count; row++) add(tile.getRow(row), ordinal);
  }

  /** Counts a tile's rows, whose values have been stored, and notes which are null. */
  final void countRows(Tile tile, int ordinal) {
    if (tile.hasNull(ordinal)) tile.markNulls(ordinal, nulls, length);
    length += tile.count;
  }

  void addArray(ArrayData values) {
    for (int index = 0, count = values.numElements(); index < count; index++) add(values, index);
  }

  void addVector(ColumnVector vector, int first, int count) {
    addArray(new ColumnarArray(vector, first, count));
  }

  void describe(Message message) {
    message.addNode(length, nulls.cardinality());
    BitSet valid = new BitSet();
    int bits = nulls.isEmpty() ? 0 : length;
    valid.set(0, bits);
    valid.andNot(nulls);
    message.addBuffer(toBuffer(valid, bits));
    describeValues(message);
  }

  final void clear() {
    nulls.clear();
    length = 0;
    clearValues();
  }

  static ByteBuffer toBuffer(BitSet bits, int count) {
    return ByteBuffer.wrap(Arrays.copyOf(bits.toByteArray(), (count + 7) / 8));
  }
}
