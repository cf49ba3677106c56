package sparkgbdt.scoring.trees;

import java.util.Arrays;
import java.util.stream.IntStream;
import org.apache.spark.unsafe.Platform;

/**
 * Decides every split for a batch of 64 rows. The result is an array of masks, with one bit for each row in each. The
 * mask of a threshold holds the rows that go right, and that of a set of categories the rows that it lists.
 *
 * <p>Each row sets its bit in one mask for each feature: that of its rank among the thresholds, or of its code. A
 * split's mask is then the union of all higher ranks, or of the codes in its set.
 */
final class SplitMasks {
  static final int EMPTY = 0; // the mask that has no row
  private static final int GROUP = 8; // the subsets of so many codes are shared between splits

  final int[] features; // that have a split
  final int[] maskOfNode;
  private final Thresholds[] numeric;
  private final Codes[] categorical;
  private final Unions unions = new Unions();
  private final int firstUnion;
  private int count = 1;

  /** One feature's masks: for missing values, and then for each rank from 0. */
  private static final class Thresholds {
    int column, first;
    int[] sorted; // as `Splits.ordered` gives them
    int[] withMissing; // by rank: its union with the missing values, or 0 if no split needs that
    long[] heap; // a binary search tree, whose root is at 1. A value goes right if it is greater
  }

  /** One feature's masks: for each code that a split lists, and then one for all other codes. */
  private static final class Codes {
    int column, first;
    int[] positions; // among those masks, by code. The last code is that of null
    int[] subsets; // by group and subset: its mask, or 0 if no split needs it
  }

  /** `tableSizes` has the number of each feature's categories. */
  SplitMasks(Nodes nodes, int[] tableSizes) {
    int[][] splits = nodes.findSplits(tableSizes.length);
    features = IntStream.range(0, splits.length).filter(feature -> splits[feature].length > 0).toArray();
    Thresholds[] thresholds = new Thresholds[splits.length];
    Codes[] codes = new Codes[splits.length];
    for (int column = 0; column < features.length; column++) {
      int feature = features[column];
      thresholds[feature] = addThresholds(column, nodes, splits[feature]);
      codes[feature] = addCodes(column, nodes, splits[feature], tableSizes[feature] + 2);
    }
    numeric = Arrays.stream(thresholds).filter(each -> each != null).toArray(Thresholds[]::new);
    categorical = Arrays.stream(codes).filter(each -> each != null).toArray(Codes[]::new);
    firstUnion = count;
    maskOfNode = new int[nodes.features.length];
    for (int node = 0; node < maskOfNode.length; node++) {
      int feature = nodes.features[node];
      if (feature < 0) continue;
      maskOfNode[node] = nodes.isCategorical(node) ? ofSet(codes[feature], nodes, node)
          : ofThreshold(thresholds[feature], nodes, node);
    }
  }

  /** Returns the number of masks. */
  int count() {
    return count;
  }

  /** Returns whether the rows in a node's mask go left. */
  static boolean goesLeft(Nodes nodes, int node) {
    return nodes.isCategorical(node) && nodes.missingGoesLeft[node] == 0;
  }

  /** `values` has 64 rows for each of `features`, and `bits` the bit of each row. `keys` and `places` are scratch. */
  void compute(float[][] values, long[] bits, long[] keys, long[] places, long[] masks) {
    Arrays.fill(masks, 0, firstUnion, 0);
    for (Thresholds each : numeric) {
      masks[each.first] = writeKeys(values[each.column], bits, keys, places);
      for (int size = 1; size < each.heap.length; size *= 2) descend(each.heap, keys, places);
      setBits(places, each.first + 1 - each.heap.length, bits, masks);
      accumulate(masks, each.first + 2, each.first + 1 + each.sorted.length);
    }
    for (Codes each : categorical) {
      findCodes(values[each.column], each.positions, places);
      setBits(places, each.first, bits, masks);
    }
    unions.compute(masks);
  }

  // Each loop is a method, so that the JIT compiles it early and keeps its few values in registers.

  /** Starts each row's search, and returns the mask of missing values. Those get the rank 0. */
  private static long writeKeys(float[] values, long[] bits, long[] keys, long[] places) {
    long missing = 0;
    for (int row = 0; row < values.length; row++) {
      long isMissing = 0x7F800000 - (Float.floatToRawIntBits(values[row]) & Integer.MAX_VALUE) >> 31;
      missing |= bits[row] & isMissing;
      keys[row] = Splits.ordered(values[row]) + (isMissing << 32);
      places[row] = 1;
    }
    return missing;
  }

  private static void descend(long[] heap, long[] keys, long[] places) {
    for (int row = 0; row < places.length; row++) {
      long place = places[row];
      places[row] = 2 * place + (Platform.getLong(heap, Platform.LONG_ARRAY_OFFSET + 8 * place) - keys[row] >>> 63);
    }
  }

  private static void findCodes(float[] values, int[] positions, long[] places) {
    for (int row = 0; row < values.length; row++) {
      places[row] = positions[values[row] == values[row] ? (int) values[row] : positions.length - 1];
    }
  }

  private static void setBits(long[] places, int first, long[] bits, long[] masks) {
    for (int row = 0; row < places.length; row++) masks[first + (int) places[row]] |= bits[row];
  }

  private static void accumulate(long[] masks, int lowest, int highest) {
    long union = 0;
    for (int at = highest; at >= lowest; at--) masks[at] = union |= masks[at];
  }

  /** Returns the mask whose number is at this offset of `numbers`. The constructors keep both within bounds. */
  static long get(long[] masks, int[] numbers, long offset) {
    return Platform.getLong(masks, Platform.LONG_ARRAY_OFFSET + 8L * Platform.getInt(numbers, offset));
  }

  /** Reserves the masks of a feature's numeric splits. Returns null if it has none. */
  private Thresholds addThresholds(int column, Nodes nodes, int[] splits) {
    int[] sorted = new int[splits.length];
    int found = 0, distinct = 0;
    for (int node : splits) {
      if (!nodes.isCategorical(node)) sorted[found++] = Splits.ordered(nodes.thresholds[node]);
    }
    if (found == 0) return null;
    Arrays.sort(sorted, 0, found);
    for (int at = 0; at < found; at++) {
      if (at == 0 || sorted[at] != sorted[distinct - 1]) sorted[distinct++] = sorted[at];
    }
    Thresholds made = new Thresholds();
    made.column = column;
    made.first = count;
    made.sorted = Arrays.copyOf(sorted, distinct);
    made.withMissing = new int[distinct + 1];
    made.heap = new long[2 * Integer.highestOneBit(distinct)];
    for (int place = 1; place < made.heap.length; place++) {
      int level = Integer.highestOneBit(place), at = (2 * (place - level) + 1) * (made.heap.length / level / 2) - 1;
      made.heap[place] = at < distinct ? sorted[at] - 1L : Integer.MAX_VALUE;
    }
    count += distinct + 2;
    return made;
  }

  /** Reserves the masks of a feature's categorical splits. Returns null if it has none. */
  private Codes addCodes(int column, Nodes nodes, int[] splits, int codeCount) {
    if (Arrays.stream(splits).noneMatch(nodes::isCategorical)) return null;
    boolean[] isListed = new boolean[codeCount];
    for (int node : splits) {
      for (int at = nodes.firstCodes[node]; at < nodes.firstCodes[node + 1]; at++) isListed[nodes.codes[at]] = true;
    }
    int[] listed = IntStream.range(0, codeCount).filter(code -> isListed[code]).toArray();
    Codes made = new Codes();
    made.column = column;
    made.first = count;
    made.positions = new int[codeCount];
    Arrays.fill(made.positions, listed.length);
    for (int position = 0; position < listed.length; position++) made.positions[listed[position]] = position;
    made.subsets = new int[listed.length / GROUP + 1 << GROUP];
    count += listed.length + 1;
    return made;
  }

  private int ofThreshold(Thresholds feature, Nodes nodes, int node) {
    int rank = Arrays.binarySearch(feature.sorted, Splits.ordered(nodes.thresholds[node])) + 1;
    int mask = feature.first + 1 + rank;
    if (nodes.missingGoesLeft[node] != 0) return mask;
    if (feature.withMissing[rank] == 0) feature.withMissing[rank] = addUnion(mask, feature.first);
    return feature.withMissing[rank];
  }

  /** Codes are listed in ascending order, so each group's come together. */
  private int ofSet(Codes feature, Nodes nodes, int node) {
    int at = nodes.firstCodes[node], end = nodes.firstCodes[node + 1], found = 0;
    int[] parts = new int[Unions.MAX_OPERANDS];
    boolean isChained = false; // a long list takes several unions, which must all be in the last pass
    while (at < end) {
      int group = feature.positions[nodes.codes[at]] / GROUP, subset = 0;
      for (; at < end && feature.positions[nodes.codes[at]] / GROUP == group; at++) {
        subset |= 1 << feature.positions[nodes.codes[at]] % GROUP;
      }
      if (found == parts.length) {
        parts[0] = addUnion(parts);
        Arrays.fill(parts, 1, found, EMPTY);
        found = 1;
        isChained = true;
      }
      parts[found++] = ofSubset(feature, group, subset);
    }
    return found == 1 ? parts[0] : addUnion(isChained ? parts : Arrays.copyOf(parts, found));
  }

  private int ofSubset(Codes feature, int group, int subset) {
    int lowest = feature.first + group * GROUP + Integer.numberOfTrailingZeros(subset), rest = subset & subset - 1;
    if (rest == 0) return lowest;
    int at = group << GROUP | subset;
    if (feature.subsets[at] == 0) feature.subsets[at] = addUnion(lowest, ofSubset(feature, group, rest));
    return feature.subsets[at];
  }

  private int addUnion(int... masks) {
    unions.add(count, masks);
    return count++;
  }
}
