package sparkgbdt.scoring.slices;

import java.nio.ByteOrder;
import java.util.Arrays;

/** One thread's masks, and where each row has its bit in them. */
final class Masks {
  final Kernels kernels;
  final long[] words;
  /** By row. `setBits` reads `positions`. */
  final long[] positions, scratch;
  private final long[] bits;
  private final int[] wordOf;

  /** The bits are in the order in which `Kernels.transpose` puts row i into byte i of memory. */
  Masks(Kernels kernels, int count) {
    this.kernels = kernels;
    words = new long[Math.multiplyExact(count, kernels.words)];
    positions = new long[kernels.rows()];
    scratch = new long[kernels.rows()];
    bits = new long[kernels.rows()];
    wordOf = new int[kernels.rows()];
    int flip = ByteOrder.nativeOrder() == ByteOrder.BIG_ENDIAN ? 7 : 0;
    for (int row = 0; row < bits.length; row++) {
      bits[row] = 1L << 8 * (row % 8 ^ flip) + row / 8 / kernels.words;
      wordOf[row] = row / 8 % kernels.words;
    }
  }

  void clear(int count) {
    Arrays.fill(words, 0, count * kernels.words, 0);
  }

  /** Puts each of the first `rows` rows into the mask that is at its position after `first`. */
  void setBits(int first, int rows) {
    int shift = Integer.numberOfTrailingZeros(kernels.words);
    for (int row = 0; row < rows; row++) words[(first + (int) positions[row] << shift) + wordOf[row]] |= bits[row];
  }
}
