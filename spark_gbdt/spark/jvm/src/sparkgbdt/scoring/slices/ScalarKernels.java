package sparkgbdt.scoring.slices;

import java.util.Arrays;
import org.apache.spark.unsafe.Platform;

/** The kernels for masks of one long, which every JVM runs well. */
final class ScalarKernels extends Kernels {
  ScalarKernels() {
    super(1);
  }

  @Override
  void accumulate(long[] masks, int lowest, int highest) {
    long union = 0;
    for (int at = highest; at >= lowest; at--) masks[at] = union |= masks[at];
  }

  @Override
  void uniteTwo(int[] unions, long[] masks) {
    for (int at = 0; at < unions.length; at += 3) masks[unions[at]] = two(masks, unions, at + 1L);
  }

  @Override
  void uniteFour(int[] unions, long[] masks) {
    for (int at = 0; at < unions.length; at += 5) masks[unions[at]] = four(masks, unions, at + 1L);
  }

  @Override
  void uniteEight(int[] unions, long[] masks) {
    for (int at = 0; at < unions.length; at += 9) {
      masks[unions[at]] = four(masks, unions, at + 1L) | four(masks, unions, at + 5L);
    }
  }

  @Override
  void descendToBlocks(int[] tests, int blocks, long[] masks, long[] reached, long[] turns) {
    reached[1] = -1;
    Arrays.fill(turns, 0);
    for (int place = 1; place < blocks; place++) {
      long rows = reached[place], second = rows & get(masks, tests, place);
      reached[2 * place] = rows ^ second;
      reached[2 * place + 1] = second;
      turns[turnOf(place, blocks)] |= second;
    }
  }

  /** A block works out the turns that all rows would take in it, and keeps those of its own rows. */
  @Override
  void descendBlocks(int[] tests, int blocks, long[] masks, long[] reached, long[] turns) {
    long first = 0, second = 0, third = 0, fourth = 0, at = blocks;
    for (int block = blocks; block < 2 * blocks; block++, at += BLOCK) {
      long rows = reached[block];
      if (rows == 0) continue;
      long turn1 = get(masks, tests, at + 1);
      long turn2 = pick(masks, tests, at + 2, turn1);
      long turn3 = pick(masks, tests, at + 4, turn1, turn2);
      long turn4 = pick(turn1, pick(masks, tests, at + 8, turn2, turn3), pick(masks, tests, at + 12, turn2, turn3));
      first |= rows & turn1;
      second |= rows & turn2;
      third |= rows & turn3;
      fourth |= rows & turn4;
    }
    turns[3] = first;
    turns[2] = second;
    turns[1] = third;
    turns[0] = fourth;
  }

  @Override
  void swap(long[] turns, int distance, long lowBits) {
    for (int pair = 0; pair < MAX_DEPTH / 2; pair++) {
      int at = pair + (pair & -distance);
      long difference = (turns[at] >>> distance ^ turns[at + distance]) & lowBits;
      turns[at] ^= difference << distance;
      turns[at + distance] ^= difference;
    }
  }

  /** Returns each row's bit from the one of four successive masks that its two turns lead to. */
  private static long pick(long[] masks, int[] tests, long at, long upper, long lower) {
    return pick(upper, pick(masks, tests, at, lower), pick(masks, tests, at + 2, lower));
  }

  private static long pick(long[] masks, int[] tests, long at, long turn) {
    return pick(turn, get(masks, tests, at), get(masks, tests, at + 1));
  }

  private static long pick(long turn, long first, long second) {
    return first ^ (first ^ second) & turn;
  }

  private static long four(long[] masks, int[] unions, long at) {
    return two(masks, unions, at) | two(masks, unions, at + 2);
  }

  private static long two(long[] masks, int[] unions, long at) {
    return get(masks, unions, at) | get(masks, unions, at + 1);
  }

  /** Returns the mask that `names` has at this position. The layouts keep both within bounds. */
  private static long get(long[] masks, int[] names, long at) {
    long name = Platform.getInt(names, Platform.INT_ARRAY_OFFSET + 4 * at);
    return Platform.getLong(masks, Platform.LONG_ARRAY_OFFSET + 8 * name);
  }
}
