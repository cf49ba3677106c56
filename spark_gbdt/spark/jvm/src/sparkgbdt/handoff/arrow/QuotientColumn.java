package sparkgbdt.handoff.arrow;

import java.math.BigInteger;
import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.handoff.buffers.Slab;

/** Decimals of up to 15 digits, as their nearest doubles. Both sides of the division are exact, so it rounds once. */
final class QuotientColumn extends FixedWidthColumn {
  private final int precision;
  private final int scale;
  private final double divisor;

  QuotientColumn(DecimalType type, Slab slab) {
    super(8, slab);
    precision = type.precision();
    scale = type.scale();
    divisor = BigInteger.TEN.pow(scale).doubleValue();
  }

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    long to = values.extend(width);
    Platform.putDouble(values.data, to, source.getDecimal(ordinal, precision, scale).toUnscaledLong() / divisor);
  }

  @Override
  void addRows(Tile tile, int ordinal) {
    long[] words = tile.readLongs(ordinal);
    for (int row = 0; row < tile.count; row++) words[row] = Double.doubleToRawLongBits(words[row] / divisor);
    values.add(words, Platform.LONG_ARRAY_OFFSET, 8L * tile.count);
    countRows(tile, ordinal);
  }
}
