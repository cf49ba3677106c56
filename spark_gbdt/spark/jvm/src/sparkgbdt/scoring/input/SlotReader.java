package sparkgbdt.scoring.input;

import java.util.Arrays;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import sparkgbdt.scoring.BadInput;
import sparkgbdt.scoring.model.Column;
import sparkgbdt.scoring.model.Row;

/** Encodes a Vector or an array of numbers. The twin of features/encoders/vector.py. */
final class SlotReader extends ColumnReader {
  private static final long serialVersionUID = 1L;
  private static final int STORAGE = 0, SIZE = 1, INDICES = 2, VALUES = 3, FIELDS = 4, SPARSE = 0; // of a Vector

  private final boolean isVector;
  private final DataType elementType;
  private final ValueType valueType;
  private final int[] order, inverse; // the input's slot for each of the model's, and the reverse; or both empty

  SlotReader(InputColumn column, DataType type, int[] order) {
    super(column, type);
    this.order = order;
    inverse = new int[order.length];
    for (int slot = 0; slot < order.length; slot++) inverse[order[slot]] = slot;
    isVector = !(type instanceof ArrayType);
    elementType = isVector ? DataTypes.DoubleType : ((ArrayType) type).elementType();
    valueType = ValueType.of(elementType);
  }

  @Override
  public void read(InternalRow row, int at, Column target, Row out) {
    int[] previous = out.entries[target.index];
    out.entries[target.index] = null;
    InternalRow vector = isVector ? row.getStruct(at, FIELDS) : null;
    if (isVector && vector.getByte(STORAGE) == SPARSE) {
      int[] entries = setEntries(vector, target, out);
      setZeros(previous, entries, target, out);
      out.entries[target.index] = entries;
      return;
    }
    ArrayData values = isVector ? vector.getArray(VALUES) : row.getArray(at);
    checkLength(values.numElements());
    for (int i = 0; i < target.slots.length; i++) {
      int slot = order.length == 0 ? target.slots[i] : order[target.slots[i]];
      if (values.isNullAt(slot)) out.set(target.first + i, Float.NaN);
      else out.set(target.first + i, valueType.encode(values, slot, elementType, typeName, target.features[i]));
    }
  }

  /** Sets the features that a sparse Vector stores, and returns their ascending positions. */
  private int[] setEntries(InternalRow vector, Column target, Row out) {
    checkLength(vector.getInt(SIZE));
    ArrayData indices = vector.getArray(INDICES), values = vector.getArray(VALUES);
    int[] positions = new int[indices.numElements()];
    if (positions.length != values.numElements()) throw refuseMalformed();
    int count = 0;
    for (int entry = 0, last = -1; entry < positions.length; entry++) {
      int slot = indices.getInt(entry);
      if (slot <= last || slot >= column.slots) throw refuseMalformed();
      last = slot;
      int i = target.find(order.length == 0 ? slot : inverse[slot]);
      if (i == target.slots.length) continue;
      positions[count++] = i;
      out.set(target.first + i, target.features[i].ofFloat(values.getDouble(entry), Double.SIZE, typeName));
    }
    if (order.length > 0) Arrays.sort(positions, 0, count);
    return Arrays.copyOf(positions, count);
  }

  /** Encodes 0 at each position that the row before has set, or at all if `previous` is null, but not at `entries`. */
  private void setZeros(int[] previous, int[] entries, Column target, Row out) {
    int count = previous == null ? target.slots.length : previous.length;
    for (int k = 0, entry = 0; k < count; k++) {
      int i = previous == null ? k : previous[k];
      while (entry < entries.length && entries[entry] < i) entry++;
      if (entry == entries.length || entries[entry] != i) {
        out.set(target.first + i, target.features[i].ofFloat(0, Double.SIZE, typeName));
      }
    }
  }

  private BadInput refuseMalformed() {
    return new BadInput("Column " + column.name + " holds a malformed sparse Vector. Its indices must ascend "
        + "from 0 to below its size, with one value for each.");
  }

  private void checkLength(int length) {
    if (length != column.slots) {
      throw new BadInput(
          "Column " + column.name + " has " + length + " values in a row, but the model takes " + column.slots + ".");
    }
  }
}
