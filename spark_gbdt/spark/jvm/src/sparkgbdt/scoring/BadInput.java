package sparkgbdt.scoring;

import java.math.BigDecimal;
import java.math.MathContext;
import java.math.RoundingMode;

/** The input cannot be scored. It is the JVM's DataError, and its messages show values as Python does. */
public final class BadInput extends IllegalArgumentException {
  private static final long serialVersionUID = 1L;
  private static final int MAX_SHOWN = 30, ALL_DIGITS = 17;

  public BadInput(String message) {
    super(message);
  }

  /** Returns the shortest text that reads back as this number. */
  public static String show(double value) {
    int digits = 1;
    while (digits < ALL_DIGITS && Double.isFinite(value) && round(value, digits).doubleValue() != value) digits++;
    String text = show(value, digits, ALL_DIGITS - 1);
    return text.matches("-?\\d+") ? text + ".0" : text;
  }

  /** Returns the number with at most these digits, and with an exponent from `firstExponent` on. */
  public static String show(double value, int digits, int firstExponent) {
    if (!Double.isFinite(value)) return value > 0 ? "inf" : value < 0 ? "-inf" : "NaN";
    BigDecimal rounded = round(value, digits).stripTrailingZeros();
    int exponent = rounded.precision() - rounded.scale() - 1;
    if (exponent >= -4 && exponent < firstExponent) return rounded.toPlainString();
    String power = (exponent < 0 ? "e-" : "e+") + (Math.abs(exponent) < 10 ? "0" : "") + Math.abs(exponent);
    return rounded.movePointLeft(exponent).toPlainString() + power;
  }

  /** Returns the text in quotes, without its middle if it is long. */
  public static String show(String text) {
    String quoted = text.contains("'") && !text.contains("\"") ? '"' + text + '"' : "'" + text + "'";
    quoted = quoted.replace("\n", "\\n");
    if (quoted.length() <= MAX_SHOWN) return quoted;
    return quoted.substring(0, 13) + "..." + quoted.substring(quoted.length() - 14);
  }

  private static BigDecimal round(double value, int digits) {
    return new BigDecimal(value).round(new MathContext(digits, RoundingMode.HALF_EVEN));
  }
}
