package sparkgbdt.handoff.arrow;

import java.math.BigInteger;
import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.unsafe.Platform;

/** Decimals, as unscaled integers of 128 bits. */
final class DecimalColumn extends Column {
  private static final int LONG_DIGITS = 18; // Spark keeps up to this many in a long

  private final int precision;
  private final int scale;
  private final Bytes values = new Bytes();

  DecimalColumn(DecimalType type) {
    precision = type.precision();
    scale = type.scale();
  }

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    Decimal value = source.getDecimal(ordinal, precision, scale);
    if (precision <= LONG_DIGITS) {
      long unscaled = value.toUnscaledLong();
      store(unscaled, unscaled >> 63);
    } else {
      BigInteger unscaled = value.toJavaBigDecimal().unscaledValue();
      store(unscaled.longValue(), unscaled.shiftRight(64).longValue());
    }
  }

  @Override
  void storeNull() {
    store(0, 0);
  }

  @Override
  void addRows(UnsafeRow[] rows, int count, int ordinal) {
    if (precision > LONG_DIGITS) {
      super.addRows(rows, count, ordinal);
      return;
    }
    for (int index = 0; index < count; index++) {
      if (rows[index].isNullAt(ordinal)) nulls.set(length + index);
      long unscaled = rows[index].getLong(ordinal);
      store(unscaled, unscaled >> 63);
    }
    length += count;
  }

  private void store(long low, long high) {
    long to = values.extend(16);
    Platform.putLong(values.data, to, low);
    Platform.putLong(values.data, to + 8, high);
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
