package sparkgbdt.scoring.slices;

import java.util.Arrays;
import java.util.stream.IntStream;
import sparkgbdt.scoring.trees.Nodes;

/**
 * Decides every split for a batch of rows. The mask of a threshold holds the rows that go right, and that of a set of
 * categories the rows that it lists.
 *
 * <p>Each row sets its bit in one mask for each feature: that of its rank among the thresholds, or of its code. A
 * split's mask is then the union of all higher ranks, or of the codes in its set.
 */
final class SplitMasks {
  static final int EMPTY = 0; // the mask that has no row
  private static final int GROUP = 8; // the subsets of so many codes are shared between splits

  final int[] features; // that have a split
  final int[] maskOfNode;
  /** By tree: the masks of its sets. Each tree overwrites those of the one before, so that they stay in the cache. */
  final Unions[] sets;
  final int count; // of masks
  private final Thresholds[] numeric; // by position in `features`, or null, like the next
  private final Codes[] categorical;
  private final Unions shared = new Unions();
  private final int firstUnion;
  private int next = 1;

  /** One feature's masks: for each rank from 0, and then for missing values. */
  private static final class Thresholds {
    int first;
    Ranks ranks;
    int[] withMissing; // by rank: its union with the missing values, or 0 if no split needs that
  }

  /** One feature's masks: for each code that a split lists, and then one for all other codes. */
  private static final class Codes {
    int first;
    int[] positions; // among those masks, by code. The last code is that of null
    int[] subsets; // by group and subset: its mask, or 0 if no split needs it
  }

  /** `tableSizes` has the number of each feature's categories. */
  SplitMasks(Nodes nodes, int[] tableSizes) {
    int[][] splits = nodes.findSplits(tableSizes.length);
    features = IntStream.range(0, splits.length).filter(feature -> splits[feature].length > 0).toArray();
    numeric = new Thresholds[features.length];
    categorical = new Codes[features.length];
    int[] columnOf = new int[splits.length];
    for (int column = 0; column < features.length; column++) {
      int feature = features[column];
      columnOf[feature] = column;
      numeric[column] = addThresholds(nodes, splits[feature]);
      categorical[column] = addCodes(nodes, splits[feature], tableSizes[feature] + 2);
    }
    firstUnion = next;
    maskOfNode = new int[nodes.features.length];
    int[][] parts = new int[maskOfNode.length][];
    for (int node = 0; node < maskOfNode.length; node++) {
      if (nodes.features[node] < 0) continue;
      int column = columnOf[nodes.features[node]];
      if (nodes.isCategorical(node)) parts[node] = findSubsets(categorical[column], nodes, node);
      else maskOfNode[node] = ofThreshold(numeric[column], nodes, node);
    }
    shared.finish();
    sets = new Unions[nodes.trees()];
    int end = next;
    for (int tree = 0; tree < sets.length; tree++) end = Math.max(end, addSets(tree, nodes, parts));
    count = end;
  }

  /** Returns whether the rows in a node's mask go left. */
  static boolean goesLeft(Nodes nodes, int node) {
    return nodes.isCategorical(node) && nodes.missingGoesLeft[node] == 0;
  }

  /** Computes all masks but `sets`, for so many rows from `first` on. `values` is by feature and row. */
  void compute(float[][] values, int first, int rows, Masks masks) {
    masks.clear(firstUnion);
    for (int column = 0; column < features.length; column++) {
      Thresholds thresholds = numeric[column];
      if (thresholds != null) {
        thresholds.ranks.find(values[features[column]], first, rows, masks.scratch, masks.positions);
        masks.setBits(thresholds.first, rows);
        masks.kernels.accumulate(masks.words, thresholds.first + 1, thresholds.first + thresholds.ranks.count);
      }
      if (categorical[column] != null) {
        findCodes(values[features[column]], first, rows, categorical[column].positions, masks.positions);
        masks.setBits(categorical[column].first, rows);
      }
    }
    shared.compute(masks.kernels, masks.words);
  }

  private static void findCodes(float[] values, int first, int rows, int[] positions, long[] found) {
    for (int row = 0; row < rows; row++) {
      float value = values[first + row];
      found[row] = positions[value == value ? (int) value : positions.length - 1];
    }
  }

  /** Reserves the masks of a feature's numeric splits. Returns null if it has none. */
  private Thresholds addThresholds(Nodes nodes, int[] splits) {
    float[] thresholds = new float[splits.length];
    int found = 0;
    for (int node : splits) {
      if (!nodes.isCategorical(node)) thresholds[found++] = nodes.thresholds[node];
    }
    if (found == 0) return null;
    Thresholds made = new Thresholds();
    made.first = next;
    made.ranks = new Ranks(Arrays.copyOf(thresholds, found));
    made.withMissing = new int[made.ranks.count + 1];
    next += made.ranks.count + 2;
    return made;
  }

  /** Reserves the masks of a feature's categorical splits. Returns null if it has none. */
  private Codes addCodes(Nodes nodes, int[] splits, int codeCount) {
    if (Arrays.stream(splits).noneMatch(nodes::isCategorical)) return null;
    boolean[] isListed = new boolean[codeCount];
    for (int node : splits) {
      for (int at = nodes.firstCodes[node]; at < nodes.firstCodes[node + 1]; at++) isListed[nodes.codes[at]] = true;
    }
    int[] listed = IntStream.range(0, codeCount).filter(code -> isListed[code]).toArray();
    Codes made = new Codes();
    made.first = next;
    made.positions = new int[codeCount];
    Arrays.fill(made.positions, listed.length);
    for (int position = 0; position < listed.length; position++) made.positions[listed[position]] = position;
    made.subsets = new int[listed.length / GROUP + 1 << GROUP];
    next += listed.length + 1;
    return made;
  }

  private int ofThreshold(Thresholds feature, Nodes nodes, int node) {
    int rank = feature.ranks.rankOf(nodes.thresholds[node]), mask = feature.first + rank;
    if (nodes.missingGoesLeft[node] != 0) return mask;
    int missing = feature.first + feature.ranks.count + 1;
    if (feature.withMissing[rank] == 0) feature.withMissing[rank] = share(mask, missing);
    return feature.withMissing[rank];
  }

  /** Returns the masks whose union is a node's set. Its codes ascend, so those of one group come together. */
  private int[] findSubsets(Codes feature, Nodes nodes, int node) {
    int at = nodes.firstCodes[node], end = nodes.firstCodes[node + 1], found = 0;
    int[] parts = new int[end - at];
    while (at < end) {
      int group = feature.positions[nodes.codes[at]] / GROUP, subset = 0;
      for (; at < end && feature.positions[nodes.codes[at]] / GROUP == group; at++) {
        subset |= 1 << feature.positions[nodes.codes[at]] % GROUP;
      }
      parts[found++] = ofSubset(feature, group, subset);
    }
    return Arrays.copyOf(parts, found);
  }

  private int ofSubset(Codes feature, int group, int subset) {
    int lowest = feature.first + group * GROUP + Integer.numberOfTrailingZeros(subset), rest = subset & subset - 1;
    if (rest == 0) return lowest;
    int at = group << GROUP | subset;
    if (feature.subsets[at] == 0) feature.subsets[at] = share(lowest, ofSubset(feature, group, rest));
    return feature.subsets[at];
  }

  private int share(int one, int other) {
    shared.add(next, one, other);
    return next++;
  }

  /** Gives each set of a tree a mask after the shared ones, and returns their end. */
  private int addSets(int tree, Nodes nodes, int[][] parts) {
    Unions unions = sets[tree] = new Unions();
    int mask = next, most = Unions.MAX_OPERANDS;
    for (int node = nodes.roots[tree]; node < nodes.roots[tree + 1]; node++) {
      if (parts[node] == null) continue;
      maskOfNode[node] = parts[node].length == 1 ? parts[node][0] : mask++;
      if (parts[node].length > 1) unions.add(mask - 1, Arrays.copyOf(parts[node], Math.min(parts[node].length, most)));
      for (int done = most; done < parts[node].length; done += most - 1) {
        int[] more = Arrays.copyOfRange(parts[node], done - 1, done - 1 + most);
        more[0] = mask - 1;
        unions.add(mask - 1, more);
      }
    }
    unions.finish();
    return mask;
  }
}
