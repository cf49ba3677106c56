package sparkgbdt.scoring.input;

import java.math.BigDecimal;
import java.util.Random;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.SpecificInternalRow;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.scoring.model.Model;

/** Makes up arguments that a model accepts, for the warm-up: numbers, known and unseen categories, and nulls. */
public final class MadeUpRows {
  private static final int RARITY = 16; // one value in so many is null, and one category unseen

  private MadeUpRows() {}

  /** `types` are those of the readers' columns, and then of any offset. Vectors and arrays are null. */
  public static InternalRow[] make(StructType types, ColumnReader[] readers, Model model, int count) {
    Random random = new Random(0);
    InternalRow[] rows = new InternalRow[count];
    for (int index = 0; index < count; index++) {
      rows[index] = new SpecificInternalRow(types);
      for (int at = 0; at < types.length(); at++) {
        DataType type = types.fields()[at].dataType();
        Object value = null;
        if (at >= readers.length) {
          value = toValue(type, "", random.nextInt(10));
        } else if (readers[at] instanceof ValueReader && random.nextInt(RARITY) > 0) {
          Object known = random.nextInt(RARITY) > 0 ? model.columns[at].features[0].pickCategory(random) : null;
          long number = known instanceof Long ? (Long) known : random.nextInt(100) - 10;
          boolean isText = known instanceof UTF8String && ValueType.of(type) == ValueType.STRING;
          value = isText ? known : toValue(type, readers[at].column.time, number);
        }
        rows[index].update(at, value);
      }
    }
    return rows;
  }

  /** Returns a value of this type that is made from the number. `time` is that of the model's column. */
  private static Object toValue(DataType type, String time, long number) {
    int day = Math.floorMod((int) number, 18) + 10;
    switch (ValueType.of(type)) {
      case BOOLEAN:
        return number % 2 == 0;
      case BYTE:
        return (byte) number;
      case SHORT:
        return (short) number;
      case INT:
      case DATE:
        return (int) number;
      case LONG:
        return number;
      case FLOAT:
        return (float) (short) number; // a larger float may be refused, as one that has lost digits
      case DOUBLE:
        return (double) (int) number;
      case DECIMAL:
        return toDecimal((DecimalType) type, number % 10);
      case STRING:
        return UTF8String.fromString(time.isEmpty() ? Long.toString(number) : "2024-01-" + day);
      case INSTANT:
      case WALL_TIME:
        return day * Times.MICROS_PER_DAY;
      default:
        return null;
    }
  }

  /** Returns a whole number, in the form that Spark's readers give to a decimal of this precision. */
  private static Decimal toDecimal(DecimalType type, long number) {
    BigDecimal value = BigDecimal.valueOf(type.precision() > type.scale() ? number : 0).setScale(type.scale());
    if (type.precision() > Decimal.MAX_LONG_DIGITS()) return Decimal.apply(value, type.precision(), type.scale());
    return Decimal.createUnsafe(value.unscaledValue().longValue(), type.precision(), type.scale());
  }
}
