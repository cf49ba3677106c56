package sparkgbdt.scoring.model;

import java.math.BigDecimal;
import java.util.Random;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.scoring.BadInput;
import sparkgbdt.scoring.Decoder;

/**
 * Turns one value into what the trees see: a float, a rank among exact borders, or a category's code. It gives the
 * bits that features/encoders/ give. `type` is the column's type, for error messages.
 */
public final class Feature {
  private static final double WHOLE_IN_DOUBLE = 0x1p53;
  private static final double[] POWERS_OF_TEN = {
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18
  };

  private final String name; // in quotes
  final CategoryTable table;
  private final Borders borders;

  Feature(Decoder message) {
    name = message.text();
    table = message.flag() ? new CategoryTable(message) : null;
    borders = message.flag() ? new Borders(message) : null;
  }

  /** Returns whether a number is simply rounded to a float, by way of a double. */
  public boolean isPlain() {
    return table == null && borders == null;
  }

  /** Encodes a number that came as a float of this many bits. */
  public float ofFloat(double value, int bits, String type) {
    return isPlain() || value != value ? (float) value : ofCheckedFloat(value, bits, type);
  }

  public float ofInteger(long value, String type) {
    if (table != null) return holds(false, type) ? table.lookUp(value) : 0;
    double nearest = value;
    if (borders == null) return (float) nearest;
    long low = value & 0xFFFFFFFFL; // each half is exact as a double, and so are these differences
    return borders.rank(nearest, ((double) (value - low) - nearest) + low);
  }

  public float ofSeconds(double seconds) {
    return borders == null ? (float) seconds : borders.rank(seconds, 0);
  }

  public float ofDecimal(Decimal value, String type) {
    if (table != null) return ofInteger(toInteger(value.toJavaBigDecimal()), type);
    if (borders == null) return toFloat(value);
    double nearest = toDouble(value);
    if (Math.abs(nearest) < WHOLE_IN_DOUBLE) return borders.rank(nearest, 0);
    BigDecimal whole = new BigDecimal(value.toJavaBigDecimal().toBigInteger());
    return borders.rank(nearest, whole.subtract(new BigDecimal(nearest)).doubleValue());
  }

  public float ofCategory(UTF8String value, String type) {
    return holds(true, type) ? table.lookUp(value) : 0;
  }

  /** Returns one of the categories as a Long or a UTF8String, or null if none is stored. */
  public Object pickCategory(Random random) {
    return table == null ? null : table.pick(random);
  }

  /** Returns the nearest double. */
  public static double toDouble(Decimal value) {
    int scale = value.scale();
    boolean isSmall = value.precision() < POWERS_OF_TEN.length && scale >= 0 && scale < POWERS_OF_TEN.length;
    return isSmall ? toDouble(value.toUnscaledLong(), scale) : Double.parseDouble(value.toJavaBigDecimal().toString());
  }

  /** The scale is from 0 to 18. Dividing one exact double by another rounds correctly, and is quicker than parsing. */
  public static double toDouble(long unscaled, int scale) {
    if (Math.abs((double) unscaled) < WHOLE_IN_DOUBLE) return unscaled / POWERS_OF_TEN[scale];
    return Double.parseDouble(BigDecimal.valueOf(unscaled, scale).toString());
  }

  /** Rounds by way of the nearest double. For a wide decimal, an estimate of that double nearly always suffices. */
  private static float toFloat(Decimal value) {
    int scale = value.scale();
    if (value.precision() >= POWERS_OF_TEN.length && scale >= 0 && scale < POWERS_OF_TEN.length) {
      double estimate = value.toJavaBigDecimal().unscaledValue().doubleValue() / POWERS_OF_TEN[scale];
      if ((float) (estimate * (1 - 0x1p-48)) == (float) (estimate * (1 + 0x1p-48))) return (float) estimate;
    }
    return (float) toDouble(value);
  }

  private float ofCheckedFloat(double value, int bits, String type) {
    if (table != null) return ofInteger(toInteger(value, bits), type);
    if (borders.isUnclear(value, bits)) {
      throw new BadInput("Feature " + name + " holds " + BadInput.show(value) + " as a " + bits + "-bit float, "
          + "which has lost digits that the model splits on. Pass it in the type that the model was trained on.");
    }
    return borders.rank(value, 0);
  }

  /** Returns whether the table has any category, or throws if they are of the other type. */
  private boolean holds(boolean isText, String type) {
    if (table.size() > 0 && table.isText != isText) {
      String expected = table.isText ? "strings" : "integers";
      throw new BadInput("Column " + name + " has type " + type + ", but its categories are " + expected + ".");
    }
    return table.size() > 0;
  }

  private long toInteger(double value, int bits) {
    int digits = bits == Float.SIZE ? 24 : 53;
    if (Math.floor(value) == value && Math.abs(value) < 1L << digits) return (long) value;
    String start = "Categorical column " + name + " holds " + BadInput.show(value);
    if (Math.floor(value) != value || Math.abs(value) >= 0x1p64) {
      throw new BadInput(start + ", which is not a 64-bit integer. Cast the column to string, or leave it numeric.");
    }
    throw new BadInput(start + " as a " + bits + "-bit float. From 2^" + digits + " on, such ids have lost digits, and "
        + "several look alike. Keep them as integers or strings from the source. They must not pass through a Vector.");
  }

  private long toInteger(BigDecimal value) {
    try {
      return value.longValueExact();
    } catch (ArithmeticException error) {
      throw new BadInput(
          "Categorical column " + name + " must hold 64-bit integers or strings, but holds " + value + ".");
    }
  }
}
