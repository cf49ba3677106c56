package sparkgbdt.scoring.trees;

import java.nio.ByteOrder;
import java.util.Arrays;
import org.apache.spark.unsafe.Platform;

/**
 * The trees, laid out for scoring 64 rows at a time by bit slicing. A long has one bit for each row, so a few logical
 * operations take all rows through a node. A row's turns at all levels are the bits of its leaf's number.
 *
 * <p>Each tree is a full heap: its root is place 1, and the children of place i are 2i and 2i + 1. A leaf above the
 * last level sends every row to the first child. The work follows the number of places, so only shallow trees gain.
 */
public final class SlicedForest {
  public static final int ROWS = Long.SIZE;
  private static final int MAX_DEPTH = Byte.SIZE, BLOCK_DEPTH = 4, BLOCK = 1 << BLOCK_DEPTH;
  private static final int MIN_STEPS_PER_FEATURE = 8; // a feature's masks cost about so many steps of a `Walk`

  /** Each row's bit. They are in the order in which `transpose` puts row i into byte i of memory. */
  private static final long[] BITS = new long[ROWS];

  static {
    int flip = ByteOrder.nativeOrder() == ByteOrder.BIG_ENDIAN ? 7 : 0;
    Arrays.setAll(BITS, row -> 1L << 8 * (row % 8 ^ flip) + row / 8);
  }

  private final int depth, blocks, leafWidth;
  private final SplitMasks splits;
  /**
   * By tree: the masks of the places above its blocks, and then those of each block. A block is a subtree of the last
   * four levels, and is a heap itself.
   */
  private final int[][] tests;
  private final float[][] leafValues; // by tree and leaf, if a leaf has one value
  private final int[][] leafNodes; // or else its node
  private final float[] values; // by node

  /** One thread's rows. */
  public final class Rows {
    /** By output and row. */
    public final float[][] sums;
    private final float[][] columns = new float[splits.features.length][ROWS];
    private final long[] masks = new long[splits.count()], keys = new long[ROWS], places = new long[ROWS];
    private final long[] reached = new long[2 * blocks], turns = new long[MAX_DEPTH];

    public Rows(int outputs) {
      sums = new float[outputs][ROWS];
    }

    public void set(int row, float[] features) {
      int[] used = splits.features;
      for (int column = 0; column < used.length; column++) columns[column][row] = features[used[column]];
    }

    /** Adds the leaves that each row reaches to `sums`, in the order of the trees. */
    public void add() {
      splits.compute(columns, BITS, keys, places, masks);
      for (int tree = 0; tree < tests.length; tree++) {
        descendToBlocks(tests[tree], masks, reached, turns, depth);
        descendBlocks(tests[tree], masks, reached, turns);
        transpose(turns);
        if (leafValues != null) addLeaves(leafValues[tree], turns, sums[tree % sums.length]);
        else addVectors(values, leafNodes[tree], turns, sums);
      }
    }
  }

  /** Returns whether these trees are shallow enough, and have enough splits for each feature, to gain. */
  public static boolean suits(Nodes nodes) {
    long steps = (long) nodes.trees() * nodes.depth;
    return nodes.depth <= MAX_DEPTH && steps >= (long) MIN_STEPS_PER_FEATURE * nodes.countFeatures();
  }

  /** `tableSizes` has the number of each feature's categories. */
  public SlicedForest(Nodes nodes, int[] tableSizes) {
    depth = Math.max(nodes.depth, BLOCK_DEPTH);
    blocks = 1 << depth - BLOCK_DEPTH;
    leafWidth = nodes.leafWidth;
    splits = new SplitMasks(nodes, tableSizes);
    tests = new int[nodes.trees()][blocks + blocks * BLOCK];
    int[][] reached = new int[tests.length][1 << depth];
    for (int tree = 0; tree < tests.length; tree++) fill(nodes, nodes.roots[tree], 1, tests[tree], reached[tree]);
    leafValues = leafWidth == 1 ? new float[tests.length][1 << depth] : null;
    for (int tree = 0; leafValues != null && tree < tests.length; tree++) {
      for (int leaf = 0; leaf < 1 << depth; leaf++) leafValues[tree][leaf] = nodes.values[reached[tree][leaf]];
    }
    leafNodes = leafValues == null ? reached : null;
    values = leafValues == null ? nodes.values : null;
  }

  /** The rows in a place's mask go to its second child. */
  private void fill(Nodes nodes, int node, int place, int[] tests, int[] reached) {
    if (place >= reached.length) {
      reached[place - reached.length] = node;
    } else if (nodes.features[node] < 0) {
      fill(nodes, node, 2 * place, tests, reached);
    } else {
      int width = Math.max(Integer.highestOneBit(place) / blocks, 1); // of the place's level in its block
      int at = place < blocks ? place : blocks + (place / width - blocks) * BLOCK + width + place % width;
      tests[at] = splits.maskOfNode[node];
      int swap = SplitMasks.goesLeft(nodes, node) ? 1 : 0;
      fill(nodes, nodes.lefts[node] + swap, 2 * place, tests, reached);
      fill(nodes, nodes.lefts[node] + 1 - swap, 2 * place + 1, tests, reached);
    }
  }

  // Each pass is a method, so that the JIT compiles it early and keeps its few values in registers.

  /** Finds the rows that reach each block, and the turns above the blocks. `turns` starts with the last level. */
  private static void descendToBlocks(int[] tests, long[] masks, long[] reached, long[] turns, int depth) {
    reached[1] = -1;
    for (int level = 0; level < MAX_DEPTH - BLOCK_DEPTH; level++) turns[BLOCK_DEPTH + level] = 0;
    for (int place = 1; place < reached.length / 2; place++) {
      long rows = reached[place], second = rows & masks[tests[place]];
      reached[2 * place] = rows ^ second;
      reached[2 * place + 1] = second;
      turns[depth - Integer.SIZE + Integer.numberOfLeadingZeros(place)] |= second;
    }
  }

  /** Finds the last four turns. A block works out the turns that all rows would take in it, and keeps its own rows'. */
  private static void descendBlocks(int[] tests, long[] masks, long[] reached, long[] turns) {
    int blocks = reached.length / 2;
    long first = 0, second = 0, third = 0, fourth = 0, at = Platform.INT_ARRAY_OFFSET + 4L * blocks;
    for (int block = blocks; block < reached.length; block++, at += 4 * BLOCK) {
      long rows = reached[block];
      if (rows == 0) continue;
      long turn1 = SplitMasks.get(masks, tests, at + 4);
      long turn2 = pick(masks, tests, at + 8, turn1);
      long turn3 = pick(masks, tests, at + 16, turn1, turn2);
      long turn4 = pick(turn1, pick(masks, tests, at + 32, turn2, turn3), pick(masks, tests, at + 48, turn2, turn3));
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

  /** Returns each row's bit from the one of four successive masks that its two turns lead to. */
  private static long pick(long[] masks, int[] tests, long at, long upper, long lower) {
    return pick(upper, pick(masks, tests, at, lower), pick(masks, tests, at + 8, lower));
  }

  private static long pick(long[] masks, int[] tests, long at, long turn) {
    return pick(turn, SplitMasks.get(masks, tests, at), SplitMasks.get(masks, tests, at + 4));
  }

  private static long pick(long turn, long first, long second) {
    return first ^ (first ^ second) & turn;
  }

  /** Transposes eight matrices of 8 x 8 bits, one in each byte of the longs. Each byte is then one row's leaf. */
  private static void transpose(long[] turns) {
    swap(turns, 0, 4, 0x0F0F0F0F0F0F0F0FL);
    swap(turns, 1, 4, 0x0F0F0F0F0F0F0F0FL);
    swap(turns, 2, 4, 0x0F0F0F0F0F0F0F0FL);
    swap(turns, 3, 4, 0x0F0F0F0F0F0F0F0FL);
    swap(turns, 0, 2, 0x3333333333333333L);
    swap(turns, 1, 2, 0x3333333333333333L);
    swap(turns, 4, 2, 0x3333333333333333L);
    swap(turns, 5, 2, 0x3333333333333333L);
    swap(turns, 0, 1, 0x5555555555555555L);
    swap(turns, 2, 1, 0x5555555555555555L);
    swap(turns, 4, 1, 0x5555555555555555L);
    swap(turns, 6, 1, 0x5555555555555555L);
  }

  private static void swap(long[] words, int at, int distance, long lowBits) {
    long difference = (words[at] >>> distance ^ words[at + distance]) & lowBits;
    words[at] ^= difference << distance;
    words[at + distance] ^= difference;
  }

  private static long leafOf(long[] leaves, int row) {
    return Platform.getByte(leaves, (long) Platform.LONG_ARRAY_OFFSET + row) & 0xFFL;
  }

  private static void addLeaves(float[] values, long[] leaves, float[] sums) {
    for (int row = 0; row < ROWS; row++) {
      sums[row] += Platform.getFloat(values, Platform.FLOAT_ARRAY_OFFSET + 4 * leafOf(leaves, row));
    }
  }

  private static void addVectors(float[] values, int[] nodes, long[] leaves, float[][] sums) {
    for (int row = 0; row < ROWS; row++) {
      int first = nodes[(int) leafOf(leaves, row)] * sums.length;
      for (int output = 0; output < sums.length; output++) sums[output][row] += values[first + output];
    }
  }
}
