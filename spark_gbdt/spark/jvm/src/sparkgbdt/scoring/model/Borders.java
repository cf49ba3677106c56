package sparkgbdt.scoring.model;

import java.util.Arrays;
import sparkgbdt.scoring.Decoder;

/** The exact borders of a feature whose values float32 would merge. The twin of features/borders.py. */
final class Borders {
  private final double[] doubles, remainders, unclearFloats, unclearDoubles;
  private final int belowZero;

  Borders(Decoder message) {
    doubles = message.doubles();
    remainders = message.doubles();
    unclearFloats = message.doubles();
    unclearDoubles = message.doubles();
    belowZero = message.number();
  }

  /** Returns the rank of a number that is given as its nearest double and a whole remainder. */
  float rank(double value, double remainder) {
    int low = 0, high = doubles.length;
    while (low < high) {
      int middle = low + high >>> 1;
      if (doubles[middle] < value || doubles[middle] == value && remainders[middle] <= remainder) low = middle + 1;
      else high = middle;
    }
    return low - belowZero;
  }

  /** Returns whether a float of this many bits stands for numbers on both sides of a border. */
  boolean isUnclear(double value, int bits) {
    return Arrays.binarySearch(bits == Float.SIZE ? unclearFloats : unclearDoubles, value) >= 0;
  }
}
