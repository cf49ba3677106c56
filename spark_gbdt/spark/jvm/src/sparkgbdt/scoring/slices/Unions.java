package sparkgbdt.scoring.slices;

import java.util.Arrays;

/**
 * Masks that are unions of other masks. They are computed in passes for 2, 4 and 8 operands, so that no branch depends
 * on a union. An operand must come from an earlier pass, or from earlier in the same one.
 */
final class Unions {
  static final int MAX_OPERANDS = 8;

  private final int[][] passes = {{}, {}, {}}; // each union's mask, and then its operands
  private final int[] lengths = new int[passes.length];

  void add(int mask, int... operands) {
    int pass = operands.length <= 2 ? 0 : operands.length <= 4 ? 1 : 2, at = lengths[pass];
    lengths[pass] += 1 + (2 << pass); // the operands that are left over are `SplitMasks.EMPTY`
    if (lengths[pass] > passes[pass].length) passes[pass] = Arrays.copyOf(passes[pass], 2 * lengths[pass]);
    passes[pass][at] = mask;
    System.arraycopy(operands, 0, passes[pass], at + 1, operands.length);
  }

  /** Must follow the last `add`. */
  void finish() {
    Arrays.setAll(passes, pass -> Arrays.copyOf(passes[pass], lengths[pass]));
  }

  void compute(Kernels kernels, long[] masks) {
    kernels.uniteTwo(passes[0], masks);
    kernels.uniteFour(passes[1], masks);
    kernels.uniteEight(passes[2], masks);
  }
}
