package sparkgbdt.scoring.slices;

import org.apache.spark.unsafe.Platform;

/** One thread's batch of rows on its way through a `SlicedForest`. */
public final class SlicedRows {
  private static final int TREES = 4; // whose leaves are added in one pass

  public final Kernels kernels;
  /** By output and row. */
  public final float[][] sums;
  private final SlicedForest forest;
  private final Masks masks;
  private final long[] reached;
  private final long[][] leaves; // by tree of a pass: a byte for each row

  public SlicedRows(SlicedForest forest, Kernels kernels, int outputs) {
    this.forest = forest;
    this.kernels = kernels;
    sums = new float[outputs][kernels.rows()];
    masks = new Masks(kernels, forest.splits.count);
    reached = new long[2 * forest.blocks * kernels.words];
    leaves = new long[TREES][Kernels.MAX_DEPTH * kernels.words];
  }

  /** Adds the leaves that so many rows from `first` on reach to `sums`, in the order of the trees. */
  public void add(float[][] features, int first, int rows) {
    forest.splits.compute(features, first, rows, masks);
    if (forest.leafValues == null) {
      for (int tree = 0; tree < forest.tests.length; tree++) addVectors(tree, rows);
    } else {
      for (int output = 0; output < sums.length; output++) addTrees(output, rows);
    }
  }

  /** A round has one tree for each output. */
  private void addTrees(int output, int rows) {
    float[][] values = forest.leafValues;
    int tree = output, step = sums.length;
    for (; tree + (TREES - 1) * step < values.length; tree += TREES * step) {
      for (int index = 0; index < TREES; index++) descend(tree + index * step, leaves[index]);
      addFour(values[tree], values[tree + step], values[tree + 2 * step], values[tree + 3 * step], sums[output], rows);
    }
    for (; tree < values.length; tree += step) {
      descend(tree, leaves[0]);
      addOne(values[tree], leaves[0], sums[output], rows);
    }
  }

  /** Leaves the number of each row's leaf in `turns`. */
  private void descend(int tree, long[] turns) {
    forest.splits.sets[tree].compute(kernels, masks.words);
    kernels.descendToBlocks(forest.tests[tree], forest.blocks, masks.words, reached, turns);
    kernels.descendBlocks(forest.tests[tree], forest.blocks, masks.words, reached, turns);
    kernels.transpose(turns);
  }

  private void addFour(float[] first, float[] second, float[] third, float[] fourth, float[] sum, int rows) {
    long[] a = leaves[0], b = leaves[1], c = leaves[2], d = leaves[3];
    for (int row = 0; row < rows; row++) {
      sum[row] = sum[row] + get(first, a, row) + get(second, b, row) + get(third, c, row) + get(fourth, d, row);
    }
  }

  private static void addOne(float[] values, long[] found, float[] sum, int rows) {
    for (int row = 0; row < rows; row++) sum[row] += get(values, found, row);
  }

  private void addVectors(int tree, int rows) {
    descend(tree, leaves[0]);
    for (int row = 0; row < rows; row++) {
      int first = forest.leafNodes[tree][(int) leafOf(leaves[0], row)] * sums.length;
      for (int output = 0; output < sums.length; output++) sums[output][row] += forest.values[first + output];
    }
  }

  /** Returns the value of a row's leaf. No bounds are checked, since a leaf's number has a bit for each level. */
  private static float get(float[] values, long[] found, int row) {
    return Platform.getFloat(values, Platform.FLOAT_ARRAY_OFFSET + 4 * leafOf(found, row));
  }

  private static long leafOf(long[] found, int row) {
    return Platform.getByte(found, (long) Platform.LONG_ARRAY_OFFSET + row) & 0xFFL;
  }
}
