package sparkgbdt.scoring.input;

import java.math.BigInteger;
import java.text.Normalizer;
import java.util.Arrays;
import java.util.HashSet;
import java.util.Set;
import java.util.regex.Pattern;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.scoring.BadInput;

/** Reads numbers that are stored as text. The twin of text_values.py and numbers_and_dates.py in features/values/. */
final class Texts {
  private static final Set<String> MARKERS = new HashSet<>(
      Arrays.asList("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N", "?"));
  private static final int EXACT_DIGITS = 15;
  private static final String GAPS = " \u00a0\u202f'\u2019"; // thousands separators other than the point and the comma
  private static final Pattern PLAIN = Pattern.compile("[-+]?(?:\\d+(?:\\.\\d*)?|\\.\\d+)(?:[eE][-+]?\\d+)?");
  private static final Pattern INTEGER = Pattern.compile("[-+]?\\d+");
  private static final Pattern NOT_A_NUMBER = Pattern.compile("(?i)[-+]?nan(?:\\(\\w*\\))?");
  private static final Pattern INFINITY = Pattern.compile("(?i)[-+]?(?:inf|infinity)");
  private static final Pattern WITH_POINT = decimalPattern('.', ','), WITH_COMMA = decimalPattern(',', '.');
  private static final Pattern FULL_WIDTH_DIGIT = Pattern.compile("[\uff10-\uff19]");
  private static final Pattern CURRENCY = Pattern.compile("^([-+(]?)\\p{Sc}\\p{Zs}*|\\p{Zs}*\\p{Sc}(\\)?)\\z");
  private static final Pattern ACCOUNTING_NEGATIVE = Pattern.compile("^\\((.*)\\)\\z|^(.*)-\\z");

  private Texts() {}

  /** Returns the text without its padding, or null if it stands for a missing value. */
  static String trim(String name, UTF8String value) {
    String text = value.toString();
    if (text.indexOf('\ufffd') >= 0 && !Arrays.equals(UTF8String.fromString(text).getBytes(), value.getBytes())) {
      throw new BadInput("Column " + name + " holds a string that is not valid UTF-8. Decode or clean it first.");
    }
    int start = 0, end = text.length();
    while (start < end && isSpace(text.charAt(start))) start++;
    while (start < end && isSpace(text.charAt(end - 1))) end--;
    text = text.substring(start, end);
    return MARKERS.contains(text) ? null : text;
  }

  /** Returns a Double, or a Long for an integer that a double would round. `mark` is "point", "comma" or "". */
  static Number parseNumber(String name, String text, String mark) {
    boolean hasComma = mark.equals("comma");
    double common = parseCommon(text, hasComma ? ',' : '.');
    if (common == common) return common;
    String plain = text, digits = text;
    if (hasComma || !PLAIN.matcher(text).matches()) {
      if (NOT_A_NUMBER.matcher(text).matches()) return Double.NaN;
      if (mark.isEmpty()) throw refuse(name, "numbers", text);
      plain = undecorate(text);
      if (INFINITY.matcher(plain).matches()) return (plain.startsWith("-") ? -1 : 1) * Double.POSITIVE_INFINITY;
      if (!(hasComma ? WITH_COMMA : WITH_POINT).matcher(plain).matches()) {
        throw refuse(name, hasComma ? "numbers with a decimal comma" : "numbers", text);
      }
      digits = removeSeparators(plain, hasComma ? ',' : '.');
    }
    double value = Double.parseDouble(digits);
    if (Math.abs(value) >= 0x1p53 && Math.abs(value) <= 0x1p63 && INTEGER.matcher(plain).matches()) {
      BigInteger whole = new BigInteger(plain);
      if (whole.bitLength() < Long.SIZE) return whole.longValue();
    }
    return value;
  }

  static BadInput refuse(String name, String noun, String text) {
    return new BadInput("Column " + name + " must hold " + noun + ", but has the string " + BadInput.show(text) + ".");
  }

  /** Parses a short number such as -12.5 without a pattern, or returns NaN. Dividing exact doubles rounds correctly. */
  private static double parseCommon(String text, char mark) {
    int first = text.startsWith("-") ? 1 : 0, digits = 0;
    double whole = 0, divisor = 0; // which is 0 before the mark
    for (int at = first; at < text.length(); at++) {
      char character = text.charAt(at);
      if (character == mark && divisor == 0) {
        divisor = 1;
      } else if (character >= '0' && character <= '9' && ++digits <= EXACT_DIGITS) {
        whole = 10 * whole + (character - '0');
        divisor *= 10;
      } else {
        return Double.NaN;
      }
    }
    return digits == 0 ? Double.NaN : (first == 0 ? whole : -whole) / Math.max(divisor, 1);
  }

  private static Pattern decimalPattern(char mark, char other) {
    String integer = "(?:\\d+|[1-9]\\d{0,2}(?:[" + other + GAPS + "]\\d{3})+)";
    return Pattern.compile("[-+]?(?:" + integer + "(?:[" + mark + "]\\d*)?|[" + mark + "]\\d+)(?:[eE][-+]?\\d+)?");
  }

  private static boolean isSpace(char character) {
    return Character.isWhitespace(character) || Character.isSpaceChar(character) || character == '\u0085';
  }

  /** Removes currency signs, and rewrites full-width digits and accounting negatives such as (5) and 5-. */
  private static String undecorate(String text) {
    if (FULL_WIDTH_DIGIT.matcher(text).find()) text = Normalizer.normalize(text, Normalizer.Form.NFKC);
    text = CURRENCY.matcher(text.replace('\u2212', '-')).replaceAll("$1$2");
    return ACCOUNTING_NEGATIVE.matcher(text).replaceAll("-$1$2");
  }

  private static String removeSeparators(String number, char mark) {
    StringBuilder digits = new StringBuilder();
    for (char character : number.toCharArray()) {
      if (character == mark) digits.append('.');
      else if (character != '.' && character != ',' && GAPS.indexOf(character) < 0) digits.append(character);
    }
    return digits.toString();
  }
}
