package sparkgbdt.scoring.model;

import java.util.Arrays;

/** The trees as flat arrays by node, as in ensemble/forest.py. Nodes are numbered across all trees. */
final class Nodes {
  final int leafWidth, depth;
  final int[] roots; // by tree, and then the number of nodes
  final int[] features; // -1 in a leaf
  final float[] thresholds;
  final byte[] missingGoesLeft;
  final int[] lefts; // 0 in a leaf. The right child is the next node
  final int[] firstCodes; // where each node's list begins in `codes`, and then their number
  final int[] codes;
  final float[] values; // (nodes, leafWidth)

  Nodes(Decoder message) {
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

  boolean isCategorical(int node) {
    return firstCodes[node + 1] > firstCodes[node];
  }
}
