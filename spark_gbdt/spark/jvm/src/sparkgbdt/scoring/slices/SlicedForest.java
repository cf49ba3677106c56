package sparkgbdt.scoring.slices;

import sparkgbdt.scoring.trees.Nodes;

/**
 * The trees, laid out for scoring batches of rows by bit slicing. A mask has one bit for each row, so a few logical
 * operations take all rows through a node. A row's turns at all levels are the bits of its leaf's number.
 *
 * <p>Each tree is a full heap: its root is place 1, and the children of place i are 2i and 2i + 1. A leaf above the
 * last level sends every row to the first child. The work follows the number of places, so only shallow trees gain.
 */
public final class SlicedForest {
  private static final int MIN_STEPS_PER_FEATURE = 8; // a feature's masks cost about so many steps of a `Walk`

  final int blocks;
  final SplitMasks splits;
  /**
   * By tree: the masks of the places above its blocks, and then those of each block. A block is a subtree of the last
   * four levels, and is a heap itself.
   */
  final int[][] tests;
  final float[][] leafValues; // by tree and leaf, if a leaf has one value
  final int[][] leafNodes; // or else its node
  final float[] values; // by node

  /** Returns whether these trees are shallow enough, and have enough splits for each feature, to gain. */
  public static boolean suits(Nodes nodes) {
    long steps = (long) nodes.trees() * nodes.depth;
    return nodes.depth <= Kernels.MAX_DEPTH && steps >= (long) MIN_STEPS_PER_FEATURE * nodes.countFeatures();
  }

  /** `tableSizes` has the number of each feature's categories. */
  public SlicedForest(Nodes nodes, int[] tableSizes) {
    int depth = Math.max(nodes.depth, Kernels.BLOCK_DEPTH);
    blocks = 1 << depth - Kernels.BLOCK_DEPTH;
    splits = new SplitMasks(nodes, tableSizes);
    tests = new int[nodes.trees()][blocks + blocks * Kernels.BLOCK];
    int[][] reached = new int[tests.length][1 << depth];
    for (int tree = 0; tree < tests.length; tree++) fill(nodes, nodes.roots[tree], 1, tests[tree], reached[tree]);
    leafValues = nodes.leafWidth == 1 ? new float[tests.length][1 << depth] : null;
    for (int tree = 0; leafValues != null && tree < tests.length; tree++) {
      for (int leaf = 0; leaf < 1 << depth; leaf++) leafValues[tree][leaf] = nodes.values[reached[tree][leaf]];
    }
    leafNodes = leafValues == null ? reached : null;
    values = leafValues == null ? nodes.values : null;
  }

  /** Returns the features that have a split. */
  public int[] features() {
    return splits.features;
  }

  /** The rows in a place's mask go to its second child. */
  private void fill(Nodes nodes, int node, int place, int[] tests, int[] reached) {
    if (place >= reached.length) {
      reached[place - reached.length] = node;
    } else if (nodes.features[node] < 0) {
      fill(nodes, node, 2 * place, tests, reached);
    } else {
      int width = Math.max(Integer.highestOneBit(place) / blocks, 1); // of the place's level in its block
      int at = place < blocks ? place : blocks + (place / width - blocks) * Kernels.BLOCK + width + place % width;
      tests[at] = splits.maskOfNode[node];
      int swap = SplitMasks.goesLeft(nodes, node) ? 1 : 0;
      fill(nodes, nodes.lefts[node] + swap, 2 * place, tests, reached);
      fill(nodes, nodes.lefts[node] + 1 - swap, 2 * place + 1, tests, reached);
    }
  }
}
