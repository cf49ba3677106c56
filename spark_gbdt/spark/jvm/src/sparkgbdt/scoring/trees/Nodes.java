package sparkgbdt.scoring.trees;

import java.util.Arrays;
import java.util.BitSet;
import sparkgbdt.scoring.Decoder;

/** The trees as flat arrays by node, as in ensemble/forest.py. Nodes are numbered across all trees. */
public final class Nodes {
  public final int leafWidth, depth;
  public final int[] roots; // by tree, and then the number of nodes
  public final int[] features; // -1 in a leaf
  public final float[] thresholds;
  public final byte[] missingGoesLeft;
  public final int[] lefts; // 0 in a leaf. The right child is the next node
  public final int[] firstCodes; // where each node's list begins in `codes`, and then their number
  public final int[] codes;
  public final float[] values; // (nodes, leafWidth)

  public Nodes(Decoder message) {
    leafWidth = message.number();
    roots = message.ints();
    features = message.ints();
    thresholds = message.floats();
    missingGoesLeft = message.bytes();
    lefts = message.ints();
    firstCodes = message.ints();
    codes = message.ints();
    values = message.floats();
    int[] levels = new int[features.length];
    for (int node = 0; node < levels.length; node++) { // a child comes after its parent
      if (features[node] >= 0) levels[lefts[node]] = levels[lefts[node] + 1] = levels[node] + 1;
    }
    depth = Arrays.stream(levels).max().orElse(0);
  }

  public int trees() {
    return roots.length - 1;
  }

  /** Returns the number of features that have a split. */
  public int countFeatures() {
    BitSet used = new BitSet();
    for (int feature : features) {
      if (feature >= 0) used.set(feature);
    }
    return used.cardinality();
  }

  /** Returns the nodes that split on each of `width` features. */
  public int[][] findSplits(int width) {
    int[] counts = new int[width];
    for (int feature : features) {
      if (feature >= 0) counts[feature]++;
    }
    int[][] splits = new int[width][];
    Arrays.setAll(splits, feature -> new int[counts[feature]]);
    for (int node = features.length - 1; node >= 0; node--) {
      if (features[node] >= 0) splits[features[node]][--counts[features[node]]] = node;
    }
    return splits;
  }

  public boolean isCategorical(int node) {
    return firstCodes[node + 1] > firstCodes[node];
  }
}
