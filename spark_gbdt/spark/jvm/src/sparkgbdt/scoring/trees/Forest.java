package sparkgbdt.scoring.trees;

import java.util.Arrays;
import org.apache.spark.unsafe.Platform;

/**
 * The trees, laid out for scoring one row at a time. A row descends all trees together, one level in each pass, so no
 * step waits for the one before it and no branch depends on the row.
 *
 * <p>The top `depth` levels are one heap: of n trees the roots are the places n to 2n - 1, and the children of place i
 * are 2i and 2i + 1. A leaf above the last level sends every row left. Usually the heap holds the whole trees. If they
 * are too uneven for that, the rows that have not reached a leaf go on along the nodes' links.
 */
public final class Forest {
  private static final int MAX_PADDING = 4; // the heap's last level has at most this many places for each node
  private static final int SMALL_DEPTH = 6; // up to this depth, padding costs too little to matter

  final int trees;
  final Splits splits;
  private final int depth, leafWidth;
  private final long[] heap; // the tests of the places above the last level
  private final float[] heapValues; // by place of the last level, if the heap holds whole trees with one value a leaf
  private final int[] heapNodes; // or else the node at each such place
  private final long[] tests; // by node, like the next two
  private final int[] lefts; // 0 in a leaf
  private final float[] values;

  /** `tableSizes` has the number of each feature's categories. */
  public Forest(Nodes nodes, int[] tableSizes) {
    long[] tests = new long[nodes.features.length];
    splits = new Splits(nodes, tableSizes, tests);
    trees = nodes.trees();
    leafWidth = nodes.leafWidth;
    double meanSize = (double) tests.length / Math.max(trees, 1);
    boolean isWhole = nodes.depth <= SMALL_DEPTH || Math.pow(2, nodes.depth) <= MAX_PADDING * meanSize;
    depth = Math.max(1, isWhole ? nodes.depth : Math.getExponent(meanSize));
    heap = new long[trees << depth];
    Arrays.fill(heap, Splits.ALWAYS_LEFT);
    int[] reached = new int[heap.length];
    for (int tree = 0; tree < trees; tree++) fill(nodes, tests, nodes.roots[tree], trees + tree, reached);

    heapValues = isWhole && leafWidth == 1 ? new float[heap.length] : null;
    for (int at = 0; heapValues != null && at < heap.length; at++) heapValues[at] = nodes.values[reached[at]];
    heapNodes = heapValues == null ? reached : null;
    values = heapValues == null ? nodes.values : null;
    this.tests = isWhole ? null : tests;
    lefts = isWhole ? null : nodes.lefts;
  }

  private void fill(Nodes nodes, long[] tests, int node, int place, int[] reached) {
    if (place >= heap.length) {
      reached[place - heap.length] = node;
    } else if (nodes.features[node] < 0) {
      fill(nodes, tests, node, 2 * place, reached);
    } else {
      heap[place] = tests[node];
      fill(nodes, tests, nodes.lefts[node], 2 * place, reached);
      fill(nodes, tests, nodes.lefts[node] + 1, 2 * place + 1, reached);
    }
  }

  /** Adds the leaves that a row reaches to `sums`, in the order of the trees. The int arrays are scratch, by tree. */
  void add(long[] keys, int[] places, int[] unfinished, float[] sums) {
    leaveRoots(heap, keys, places, splits.hasShifts);
    boolean addsAtOnce = heapValues != null && sums.length == 1 && depth > 1;
    for (int level = addsAtOnce ? 2 : 1; level < depth; level++) descend(heap, keys, places, splits.hasShifts);
    if (addsAtOnce) {
      sums[0] = descendAndAdd(heap, keys, places, splits.hasShifts, heapValues, sums[0]);
    } else if (heapValues != null) {
      addLeaves(heapValues, places, heap.length, sums);
    } else {
      for (int tree = 0; tree < places.length; tree++) places[tree] = heapNodes[places[tree] - heap.length];
      if (lefts != null) followLinks(keys, places, unfinished);
      addLeaves(values, places, 0, sums);
    }
  }

  // Each pass is a method, so that the JIT compiles it early and keeps its few values in registers.

  private static void leaveRoots(long[] heap, long[] keys, int[] places, boolean hasShifts) {
    for (int tree = 0; tree < places.length; tree++) {
      places[tree] = (int) step(heap, keys, places.length + tree, hasShifts);
    }
  }

  private static void descend(long[] heap, long[] keys, int[] places, boolean hasShifts) {
    for (int tree = 0; tree < places.length; tree++) places[tree] = (int) step(heap, keys, places[tree], hasShifts);
  }

  /** Takes the last step and sums in one pass, since the additions must wait for each other but the steps need not. */
  private static float descendAndAdd(
      long[] heap, long[] keys, int[] places, boolean hasShifts, float[] values, float sum) {
    long first = Platform.FLOAT_ARRAY_OFFSET - 4L * values.length;
    for (int place : places) sum += Platform.getFloat(values, first + 4 * step(heap, keys, place, hasShifts));
    return sum;
  }

  /** Returns the child that the row goes to. No bounds are checked, since `depth` steps from a root keep them. */
  private static long step(long[] heap, long[] keys, long place, boolean hasShifts) {
    long test = Platform.getLong(heap, Platform.LONG_ARRAY_OFFSET + 8 * place);
    return 2 * place + Splits.goesRight(test, keys, hasShifts);
  }

  /** Moves each tree's node down to a leaf. Every pass keeps only the trees that need another. */
  private void followLinks(long[] keys, int[] nodes, int[] unfinished) {
    int count = 0;
    for (int tree = 0; tree < nodes.length; tree++) {
      unfinished[count] = tree;
      count += -lefts[nodes[tree]] >>> 31;
    }
    while (count > 0) count = followOneLink(keys, nodes, unfinished, count);
  }

  private int followOneLink(long[] keys, int[] nodes, int[] unfinished, int count) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
      int tree = unfinished[i], node = nodes[tree];
      nodes[tree] = node = lefts[node] + (int) Splits.goesRight(tests[node], keys, splits.hasShifts);
      unfinished[kept] = tree;
      kept += -lefts[node] >>> 31;
    }
    return kept;
  }

  /** A round has one tree for each output, or one tree whose leaves hold all outputs. */
  private void addLeaves(float[] leafValues, int[] leaves, int firstLeaf, float[] sums) {
    if (leafWidth > 1) {
      for (int leaf : leaves) {
        for (int output = 0; output < sums.length; output++) sums[output] += leafValues[leaf * leafWidth + output];
      }
      return;
    }
    for (int output = 0; output < sums.length; output++) {
      float sum = sums[output];
      for (int tree = output; tree < leaves.length; tree += sums.length) sum += leafValues[leaves[tree] - firstLeaf];
      sums[output] = sum;
    }
  }
}
