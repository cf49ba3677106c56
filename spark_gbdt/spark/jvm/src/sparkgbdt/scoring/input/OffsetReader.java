package sparkgbdt.scoring.input;

import java.io.Serializable;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.types.DataType;
import sparkgbdt.scoring.BadInput;
import sparkgbdt.scoring.model.Feature;
import sparkgbdt.scoring.model.Row;

/** Reads and checks a row's offset. The twin of `read_offsets` in features/targets.py. */
public final class OffsetReader implements Serializable {
  private static final long serialVersionUID = 1L;
  private static final double MAX_MAGNITUDE = 1e18;

  private final String name; // in quotes
  private final DataType type;
  private final ValueType valueType;

  public OffsetReader(String name, DataType type) {
    this.name = name;
    this.type = type;
    valueType = ValueType.of(type);
    if (valueType == null || !valueType.time.isEmpty()) {
      throw refuse("must hold numbers, but has type " + type.simpleString() + ".");
    }
  }

  public double read(InternalRow row, int at) {
    if (row.isNullAt(at)) throw refuse("holds a null. Every row needs its offset.");
    double value = readNumber(row, at);
    if (Math.abs(value) <= MAX_MAGNITUDE) return value;
    throw refuse("holds " + BadInput.show(value, 9, 9) + ". This library takes only offsets within +-1e+18.");
  }

  private double readNumber(InternalRow row, int at) {
    if (valueType == ValueType.DOUBLE) return row.getDouble(at);
    if (valueType == ValueType.FLOAT) return Row.flush(row.getFloat(at));
    if (valueType == ValueType.DECIMAL) return Feature.toDouble(ValueType.readDecimal(row, at, type));
    if (valueType != ValueType.STRING) return valueType.readInteger(row, at);
    String text = Texts.trim(name, row.getUTF8String(at));
    return text == null ? Double.NaN : Texts.parseNumber(name, text, "").doubleValue();
  }

  private BadInput refuse(String finding) {
    return new BadInput("Offset column " + name + " " + finding);
  }
}
