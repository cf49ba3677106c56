package sparkgbdt.scoring.slices;

import java.util.Arrays;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.trees.Splits;

/**
 * Finds how many of a feature's thresholds each value reaches. The range of the thresholds is divided into equal cells,
 * and a binary search then covers only as many thresholds as the fullest cell has.
 */
final class Ranks {
  private static final int CELLS_PER_THRESHOLD = 4;

  final int count; // of thresholds
  private final long[] keys; // just below each threshold's, ascending, and then some that no value reaches
  private final float low, scale;
  private final int[] firsts; // by cell: the number of thresholds in lower ones
  private final int firstStep;

  /** `thresholds` may repeat. */
  Ranks(float[] thresholds) {
    int[] sorted = new int[thresholds.length];
    for (int at = 0; at < sorted.length; at++) sorted[at] = Splits.ordered(thresholds[at]);
    Arrays.sort(sorted);
    int distinct = 0;
    for (int key : sorted) {
      if (distinct == 0 || key != sorted[distinct - 1]) sorted[distinct++] = key;
    }
    count = distinct;
    firsts = new int[CELLS_PER_THRESHOLD * count];
    int margin = count / 64; // the outermost thresholds may be far from the others
    float lowest = toFloat(sorted[margin]), highest = toFloat(sorted[count - 1 - margin]);
    float cellsPerUnit = firsts.length / (highest - lowest);
    boolean hasRange = Float.isFinite(lowest) && Float.isFinite(cellsPerUnit) && cellsPerUnit > 0;
    low = hasRange ? lowest : 0;
    scale = hasRange ? cellsPerUnit : 1;
    for (int at = 0; at < count; at++) {
      float threshold = toFloat(sorted[at]);
      firsts[threshold == threshold ? findCell(threshold) : sorted[at] < 0 ? 0 : firsts.length - 1]++;
    }
    int fullest = 0;
    for (int cell = 0, below = 0; cell < firsts.length; cell++) {
      fullest = Math.max(fullest, firsts[cell]);
      below += firsts[cell];
      firsts[cell] = below - firsts[cell];
    }
    firstStep = Integer.highestOneBit(fullest);
    keys = new long[count + 2 * firstStep];
    Arrays.setAll(keys, at -> at < count ? sorted[at] - 1L : Integer.MAX_VALUE);
  }

  /** Returns the least rank that reaches this threshold. */
  int rankOf(float threshold) {
    return Arrays.binarySearch(keys, 0, count, Splits.ordered(threshold) - 1L) + 1;
  }

  /** Writes the ranks of so many values from `first` on, with `count + 1` for NaN. `scratch` is as long as `ranks`. */
  void find(float[] values, int first, int rows, long[] scratch, long[] ranks) {
    start(values, first, rows, scratch, ranks);
    for (int step = firstStep; step > 0; step /= 2) advance(keys, step, rows, scratch, ranks);
  }

  // Each loop is a method, so that the JIT compiles it early and keeps its few values in registers.

  private void start(float[] values, int first, int rows, long[] valueKeys, long[] ranks) {
    for (int row = 0; row < rows; row++) {
      float value = values[first + row];
      valueKeys[row] = Splits.ordered(value);
      ranks[row] = value == value ? firsts[findCell(value)] : count + 1;
    }
  }

  /** No bounds are checked, since `keys` has room for all steps from any rank. */
  private static void advance(long[] keys, long step, int rows, long[] valueKeys, long[] ranks) {
    long first = Platform.LONG_ARRAY_OFFSET + 8 * (step - 1);
    for (int row = 0; row < rows; row++) {
      ranks[row] += Platform.getLong(keys, first + 8 * ranks[row]) - valueKeys[row] >> 63 & step;
    }
  }

  /** A greater value never gets a lower cell, since each operation rounds monotonically. */
  private int findCell(float value) {
    return Math.min(Math.max((int) ((value - low) * scale), 0), firsts.length - 1);
  }

  private static float toFloat(int key) {
    return Float.intBitsToFloat(key ^ key >> 31 >>> 1);
  }
}
