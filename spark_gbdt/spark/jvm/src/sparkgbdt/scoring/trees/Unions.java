package sparkgbdt.scoring.trees;

import java.util.Arrays;
import org.apache.spark.unsafe.Platform;

/**
 * Masks that are unions of other masks. They are computed in passes for 2, 4 and 8 operands, so that no branch depends
 * on a union. An operand must come from an earlier pass, or from earlier in the same one.
 */
final class Unions {
  static final int MAX_OPERANDS = 8;

  private final int[][] passes = {new int[0], new int[0], new int[0]}; // each union's mask, and then its operands
  private final int[] lengths = new int[passes.length];

  void add(int mask, int... operands) {
    int pass = operands.length <= 2 ? 0 : operands.length <= 4 ? 1 : 2, at = lengths[pass];
    lengths[pass] += 1 + (2 << pass); // the operands that are left over are `SplitMasks.EMPTY`
    if (lengths[pass] > passes[pass].length) passes[pass] = Arrays.copyOf(passes[pass], lengths[pass] / 2 * 3 + 3);
    passes[pass][at] = mask;
    System.arraycopy(operands, 0, passes[pass], at + 1, operands.length);
  }

  void compute(long[] masks) {
    uniteTwo(passes[0], lengths[0], masks);
    uniteFour(passes[1], lengths[1], masks);
    uniteEight(passes[2], lengths[2], masks);
  }

  private static void uniteTwo(int[] pass, int length, long[] masks) {
    for (long at = Platform.INT_ARRAY_OFFSET, end = at + 4L * length; at < end; at += 4 * 3) {
      put(masks, pass, at, two(masks, pass, at + 4));
    }
  }

  private static void uniteFour(int[] pass, int length, long[] masks) {
    for (long at = Platform.INT_ARRAY_OFFSET, end = at + 4L * length; at < end; at += 4 * 5) {
      put(masks, pass, at, four(masks, pass, at + 4));
    }
  }

  private static void uniteEight(int[] pass, int length, long[] masks) {
    for (long at = Platform.INT_ARRAY_OFFSET, end = at + 4L * length; at < end; at += 4 * 9) {
      put(masks, pass, at, four(masks, pass, at + 4) | four(masks, pass, at + 20));
    }
  }

  private static long four(long[] masks, int[] pass, long at) {
    return two(masks, pass, at) | two(masks, pass, at + 8);
  }

  private static long two(long[] masks, int[] pass, long at) {
    return SplitMasks.get(masks, pass, at) | SplitMasks.get(masks, pass, at + 4);
  }

  private static void put(long[] masks, int[] pass, long at, long mask) {
    Platform.putLong(masks, Platform.LONG_ARRAY_OFFSET + 8L * Platform.getInt(pass, at), mask);
  }
}
