package sparkgbdt.handoff.arrow;

import java.math.BigInteger;
import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.handoff.buffers.Slab;

/** Decimals, as unscaled integers of 128 bits. */
final class DecimalColumn extends FixedWidthColumn {
  private static final int LONG_DIGITS = 18; // Spark keeps up to this many in a long

  private final int precision;
  private final int scale;

  DecimalColumn(DecimalType type, Slab slab) {
    super(16, slab);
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
  void addRows(Tile tile, int ordinal) {
    if (precision > LONG_DIGITS) {
      super.addRows(tile, ordinal);
      return;
    }
    values.add(widen(tile.readLongs(ordinal), tile.count), Platform.LONG_ARRAY_OFFSET, 16L * tile.count);
    countRows(tile, ordinal);
  }

  /** Gives each of the first `count` integers a second word for its sign, in place. */
  private static long[] widen(long[] words, int count) {
    for (int index = count - 1; index >= 0; index--) {
      long unscaled = words[index];
      words[2 * index] = unscaled;
      words[2 * index + 1] = unscaled >> 63;
    }
    return words;
  }

  private void store(long low, long high) {
    long to = values.extend(16);
    Platform.putLong(values.data, to, low);
    Platform.putLong(values.data, to + 8, high);
  }
}
