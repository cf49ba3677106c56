package sparkgbdt.scoring.input;

import java.time.Instant;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.YearMonth;
import java.time.ZoneId;
import java.time.ZoneOffset;
import java.time.zone.ZoneRules;
import java.util.Locale;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Parses dates and timestamps, and converts between instants and wall-clock times, all as microseconds since 1970. The
 * twin of text_values.py, numbers_and_dates.py and time_zones.py in features/values/.
 */
final class Times {
  static final long MICROS = 1_000_000, DAY = 86_400, MICROS_PER_DAY = DAY * MICROS;
  private static final long FIRST_SECOND = -719_160 * DAY, LAST_SECOND = 2_932_893 * DAY, NONE = Long.MIN_VALUE;
  private static final String COMMON = "0000-00-00 00:00:00";
  private static final String MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec";
  private static final String MONTH = "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
      + "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?";
  private static final String TH = "(?:st|nd|rd|th)?";
  private static final Pattern TIME = Pattern.compile("(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
      + "(?<a>\\d{1,4}|" + MONTH + ")" + TH + "[-./ ]+(?:of )?(?<b>\\d\\d?|" + MONTH + ")" + TH
      + "[-./, ]+(?<c>\\d{1,4})"
      + "(?:(?:t|,? )(?<hour>\\d\\d?):(?<minute>[0-5]\\d)(?::(?<second>[0-5]\\d)(?:[.,](?<fraction>\\d{1,6})\\d*)?)?"
      + "\\p{Zs}?(?<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?<sign>[-+])(?<hours>\\d\\d):?(?<minutes>\\d\\d)?)?)?");
  private static final Pattern WITH_ZONE = Pattern.compile("(?i)\\d:\\d.*(?:z|utc|gmt|[-+][\\d:]+)\\z");

  private Times() {}

  /** Splits off the whole seconds first, so that an instant rounds as it does in any other unit. */
  static double toSeconds(long micros) {
    return Math.floorDiv(micros, MICROS) + Math.floorMod(micros, MICROS) / 1e6;
  }

  /** Converts a wall-clock time to an instant, or back. A time that is repeated or skipped has the earlier offset. */
  static long convert(long micros, ZoneId zone, boolean toInstant) {
    long second = Math.max(FIRST_SECOND, Math.min(LAST_SECOND, Math.floorDiv(micros, MICROS)));
    ZoneRules rules = zone.getRules();
    if (!toInstant) return micros + MICROS * rules.getOffset(Instant.ofEpochSecond(second)).getTotalSeconds();
    return micros - MICROS * rules.getOffset(LocalDateTime.ofEpochSecond(second, 0, ZoneOffset.UTC)).getTotalSeconds();
  }

  /** Returns the days since 1970. The text may have a time of day if it is midnight. */
  static long parseDate(InputColumn column, String text) {
    long micros = parse(column, text, "dates", "2024-01-31");
    if (micros % MICROS_PER_DAY != 0) throw Texts.refuse(column.name, "dates without a time of day", text);
    return micros / MICROS_PER_DAY;
  }

  /** Returns the time on the column's clock. `zone` is null for UTC. */
  static long parseTimestamp(InputColumn column, String text, ZoneId zone) {
    long micros = parse(column, text, "timestamps", "2024-01-31T17:30:00");
    boolean wantsInstant = !column.clock.equals("wall");
    if (zone == null || WITH_ZONE.matcher(text).find() == wantsInstant) return micros;
    return convert(micros, zone, wantsInstant);
  }

  /** Unless the column says whether the day or the month is first, 01/02/2024 is refused. */
  private static long parse(InputColumn column, String text, String noun, String example) {
    long common = parseCommon(text);
    if (common != NONE) return common;
    Matcher parts = TIME.matcher(text.toLowerCase(Locale.ROOT));
    long byDay = NONE, byMonth = NONE;
    if (parts.matches()) {
      byDay = toMicros(parts, read(parts, "a") > 0);
      byMonth = toMicros(parts, read(parts, "b") < 0);
    }
    if (column.text.equals("day first") || column.text.equals("month first")) {
      long micros = column.text.equals("day first") ? byDay : byMonth;
      if (micros == NONE) throw Texts.refuse(column.name, noun + " with the " + column.text, text);
      return micros;
    }
    if (byDay == NONE ? byMonth == NONE : byMonth != NONE && byMonth != byDay) {
      throw Texts.refuse(column.name, noun + " such as " + example, text);
    }
    return byDay == NONE ? byMonth : byDay;
  }

  /** Parses the forms 2024-01-31 and 2024-01-31 17:30:00 without a pattern, or returns NONE. */
  private static long parseCommon(String text) {
    if (text.length() != COMMON.indexOf(' ') && text.length() != COMMON.length()) return NONE;
    int[] parts = new int[6];
    for (int at = 0, part = 0; at < text.length(); at++) {
      char character = text.charAt(at), expected = COMMON.charAt(at);
      if (expected == '0' && character >= '0' && character <= '9') parts[part] = 10 * parts[part] + (character - '0');
      else if (expected != '0' && (character == expected || character == 'T' && expected == ' ')) part++;
      else return NONE;
    }
    int month = parts[1], day = parts[2], hour = parts[3], minute = parts[4], second = parts[5];
    if (month == 0 || month > 12 || !YearMonth.of(parts[0], month).isValidDay(day)) return NONE;
    if (hour > 23 || minute > 59 || second > 59) return NONE;
    return (LocalDate.of(parts[0], month, day).toEpochDay() * DAY + 60 * (60 * hour + minute) + second) * MICROS;
  }

  /** Returns NONE if the parts name no real time, or lack the century. */
  private static long toMicros(Matcher parts, boolean isDayFirst) {
    int a = read(parts, "a"), b = read(parts, "b"), c = read(parts, "c"), hour = read(parts, "hour");
    boolean isYearFirst = a > 0 && parts.group("a").length() == 4;
    int year = isYearFirst ? a : c, month = Math.abs(isYearFirst || isDayFirst ? b : a);
    int day = isYearFirst ? c : isDayFirst ? a : b;
    String half = parts.group("half"), fraction = parts.group("fraction");
    if (hour > (half == null ? 23 : 12) || !isYearFirst && year < 1000 || month == 0 || month > 12) return NONE;
    if (!YearMonth.of(year, month).isValidDay(day)) return NONE;
    if (half != null) hour = hour % 12 + (half.equals("pm") ? 12 : 0);
    int offset = (60 * read(parts, "hours") + read(parts, "minutes")) * ("-".equals(parts.group("sign")) ? -1 : 1);
    long minutes = 60 * hour + read(parts, "minute") - offset;
    long seconds = LocalDate.of(year, month, day).toEpochDay() * DAY + 60 * minutes + read(parts, "second");
    return seconds * MICROS + (fraction == null ? 0 : Integer.parseInt((fraction + "00000").substring(0, 6)));
  }

  /** Returns a part as a number. A month's name gives minus its number, and an absent part 0. */
  private static int read(Matcher parts, String name) {
    String part = parts.group(name);
    if (part == null) return 0;
    return part.charAt(0) <= '9' ? Integer.parseInt(part) : -(MONTHS.indexOf(part.substring(0, 3)) / 4 + 1);
  }
}
