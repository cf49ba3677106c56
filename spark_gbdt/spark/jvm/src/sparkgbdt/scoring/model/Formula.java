package sparkgbdt.scoring.model;

import java.time.LocalDate;
import java.util.Arrays;
import java.util.function.IntConsumer;
import sparkgbdt.scoring.Decoder;

/** One operation of a derived feature, with its operands. The twin of features/formulas/computing.py. */
final class Formula {
  /** In the order of `OPERATIONS` in features/formulas/formula.py. */
  private enum Operation {
    NUMBER, SECONDS, MIDNIGHT, ADD, SUBTRACT, MULTIPLY, DIVIDE, HOUR, WEEKDAY, DAY, MONTH, LOWEST, MEDIAN, HIGHEST
  }

  private static final long SECONDS_PER_DAY = 86_400;

  private final Operation operation;
  private final int feature; // that an input or a reference reads, or -1
  private final Formula left, right; // or null. A reference has neither
  private final float[] references; // by code. The last is for null
  private final double[] starts, offsets; // of the periods of a time zone

  Formula(Decoder message) {
    operation = Operation.values()[message.number()];
    feature = message.number();
    references = message.floats();
    starts = message.doubles();
    offsets = message.doubles();
    int operands = message.number();
    left = operands > 0 ? new Formula(message) : null;
    right = operands > 1 ? new Formula(message) : null;
  }

  /** Tells `encoded` each feature whose encoded value the formula reads, and `exact` each whose seconds it reads. */
  void listInputs(IntConsumer encoded, IntConsumer exact) {
    if (feature >= 0) (operation == Operation.SECONDS ? exact : encoded).accept(feature);
    if (left != null) left.listInputs(encoded, exact);
    if (right != null) right.listInputs(encoded, exact);
  }

  /** Returns the value for one row. Both arrays are by feature. */
  double compute(float[] values, double[] seconds) {
    if (operation == Operation.SECONDS) return seconds[feature];
    if (feature >= 0) return read(values[feature]);
    double first = left.compute(values, seconds);
    return right == null ? readCalendar(first) : combine(first, right.compute(values, seconds));
  }

  /** Does the same for the first `rows` rows of a batch. The result is `scratch[level]`, and later levels change. */
  double[] compute(float[][] features, double[][] seconds, int rows, double[][] scratch, int level) {
    double[] out = scratch[level];
    if (operation == Operation.SECONDS) System.arraycopy(seconds[feature], 0, out, 0, rows);
    else if (feature >= 0) readAll(features[feature], rows, out);
    else left.compute(features, seconds, rows, scratch, level);
    if (right != null) combineAll(out, right.compute(features, seconds, rows, scratch, level + 1), rows);
    else if (left != null) readCalendars(out, rows);
    return out;
  }

  /** Returns how many levels of scratch a batch needs. */
  int countLevels() {
    return left == null ? 1 : Math.max(left.countLevels(), right == null ? 1 : 1 + right.countLevels());
  }

  private void readAll(float[] values, int rows, double[] out) {
    for (int row = 0; row < rows; row++) out[row] = read(values[row]);
  }

  private void combineAll(double[] firsts, double[] seconds, int rows) {
    for (int row = 0; row < rows; row++) firsts[row] = combine(firsts[row], seconds[row]);
  }

  private void readCalendars(double[] times, int rows) {
    for (int row = 0; row < rows; row++) times[row] = readCalendar(times[row]);
  }

  private double read(float value) {
    if (operation == Operation.NUMBER) return Row.flush(value);
    if (operation == Operation.MIDNIGHT) return (double) Row.flush(value) * SECONDS_PER_DAY;
    return references[value == value ? (int) value : references.length - 1];
  }

  private double combine(double first, double second) {
    if (operation == Operation.ADD) return Row.flush(first + second);
    if (operation == Operation.SUBTRACT) return Row.flush(first - second);
    if (operation == Operation.MULTIPLY) return Row.flush(first * second);
    return second == 0 ? Double.NaN : Row.flush(first / second);
  }

  /** Spark's times are small enough for every step in Python to be exact, so integers give the same results. */
  private double readCalendar(double seconds) {
    if (seconds != seconds) return seconds;
    int found = Arrays.binarySearch(starts, seconds + 0.0);
    long local = (long) Math.floor(seconds) + (long) offsets[found < 0 ? -found - 2 : found];
    long days = Math.floorDiv(local, SECONDS_PER_DAY);
    if (operation == Operation.HOUR) return (local - days * SECONDS_PER_DAY) / 3600;
    if (operation == Operation.WEEKDAY) return Math.floorMod(days + 3, 7L) + 1;
    LocalDate date = LocalDate.ofEpochDay(days);
    return operation == Operation.DAY ? date.getDayOfMonth() : date.getMonthValue();
  }
}
