package sparkgbdt.scoring.input;

import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import sparkgbdt.scoring.model.BadInput;
import sparkgbdt.scoring.model.Feature;

/** Encodes a Vector or an array of numbers. The twin of features/encoders/vector.py. */
final class SlotReader extends ColumnReader {
  private static final long serialVersionUID = 1L;
  private static final int STORAGE = 0, SIZE = 1, INDICES = 2, VALUES = 3, FIELDS = 4, SPARSE = 0; // of a Vector

  private final boolean isVector;
  private final DataType elementType;
  private final ValueType valueType;
  private final int[] order;

  SlotReader(InputColumn column, DataType type, int[] order) {
    super(column, type);
    this.order = order;
    isVector = !(type instanceof ArrayType);
    elementType = isVector ? DataTypes.DoubleType : ((ArrayType) type).elementType();
    valueType = ValueType.of(elementType);
  }

  @Override
  public void read(InternalRow row, int at, int[] slots, Feature[] features, float[] out, int first) {
    InternalRow vector = isVector ? row.getStruct(at, FIELDS) : null;
    if (isVector && vector.getByte(STORAGE) == SPARSE) {
      readSparse(vector, slots, features, out, first);
      return;
    }
    ArrayData values = isVector ? vector.getArray(VALUES) : row.getArray(at);
    checkLength(values.numElements());
    for (int i = 0; i < slots.length; i++) {
      int slot = order.length == 0 ? slots[i] : order[slots[i]];
      if (values.isNullAt(slot)) out[first + i] = Float.NaN;
      else out[first + i] = valueType.encode(values, slot, elementType, typeName, features[i]);
    }
  }

  private void readSparse(InternalRow vector, int[] slots, Feature[] features, float[] out, int first) {
    checkLength(vector.getInt(SIZE));
    int[] indices = vector.getArray(INDICES).toIntArray();
    ArrayData values = vector.getArray(VALUES);
    boolean isValid = indices.length == values.numElements();
    for (int i = 0; i < indices.length; i++) {
      isValid &= indices[i] > (i == 0 ? -1 : indices[i - 1]) && indices[i] < column.slots;
    }
    if (!isValid) {
      throw new BadInput("Column " + column.name + " holds a malformed sparse Vector. Its indices must ascend "
          + "from 0 to below its size, with one value for each.");
    }
    for (int i = 0, entry = 0; i < slots.length; i++) {
      int slot = order.length == 0 ? slots[i] : order[slots[i]];
      while (entry > 0 && indices[entry - 1] >= slot) entry--; // only if the input has another order
      while (entry < indices.length && indices[entry] < slot) entry++;
      double value = entry < indices.length && indices[entry] == slot ? values.getDouble(entry) : 0;
      out[first + i] = features[i].ofFloat(value, Double.SIZE, typeName);
    }
  }

  private void checkLength(int length) {
    if (length != column.slots) {
      throw new BadInput(
          "Column " + column.name + " has " + length + " values in a row, but the model takes " + column.slots + ".");
    }
  }
}
