package sparkgbdt.scoring.trees;

import java.nio.IntBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.BadInput;

/**
 * Turns every split into one long, its test, and a row into an array of longs, its keys. One subtraction then decides
 * a split of any kind, with no branch: a row goes right if `key << shift` exceeds the test.
 *
 * <p>A test holds a threshold in its top 33 bits, then the place of its key in 25 bits, and the shift in the last 6. A
 * model without categorical splits needs no shift, and has the key's offset in bytes in those 31 bits.
 *
 * <p>Each feature has two keys, which sort as its value does. A missing value is the least in one and the greatest in
 * the other. A categorical feature also has a bit for each of its splits, which is 1 where the row's code goes left.
 * These fill the top halves of further keys, and the shift moves a split's bit to the sign.
 */
public final class Splits {
  static final long ALWAYS_LEFT = (long) Integer.MAX_VALUE << 31;
  private static final int MAX_KEYS = (1 << 25) - 1, SHIFT_BITS = 6, BITS_PER_KEY = 32;
  private static final long LOW_BITS = Integer.MAX_VALUE; // above the low bits of any test, so that a tie goes right
  private static final long LEAST = (long) Integer.MIN_VALUE << 31, GREATEST = ALWAYS_LEFT - 1;
  private static final long GUARD = 1L << 31; // keeps a shifted key so far from 0 and overflow that its sign decides

  final int keyCount;
  final boolean hasShifts;
  private final CategoryKeys[] categorical;

  /** The keys of one feature's categorical splits, for each of its codes. */
  private static final class CategoryKeys {
    int feature, first, count, nullCode;
    long[] byCode;
  }

  /** Writes the test of each node into `tests`. `tableSizes` has the number of each feature's categories. */
  Splits(Nodes nodes, int[] tableSizes, long[] tests) {
    hasShifts = nodes.codes.length > 0;
    Map<Integer, List<Integer>> byFeature = new HashMap<>();
    for (int node = 0; node < tests.length; node++) {
      int feature = nodes.features[node];
      if (feature < 0) {
        tests[node] = ALWAYS_LEFT;
      } else if (nodes.isCategorical(node)) {
        byFeature.computeIfAbsent(feature, absent -> new ArrayList<>()).add(node);
      } else {
        long key = 2L * feature + (nodes.missingGoesLeft[node] != 0 ? 0 : 1);
        tests[node] = (long) ordered(nodes.thresholds[node]) << 31 | key << (hasShifts ? SHIFT_BITS : 3);
      }
    }
    List<CategoryKeys> tables = new ArrayList<>();
    long count = 2L * tableSizes.length;
    for (Map.Entry<Integer, List<Integer>> entry : byFeature.entrySet()) {
      CategoryKeys keys = new CategoryKeys();
      keys.feature = entry.getKey();
      keys.first = (int) count;
      keys.nullCode = tableSizes[keys.feature] + 1;
      fill(keys, nodes, entry.getValue(), tests);
      tables.add(keys);
      count += keys.count;
    }
    if (count > MAX_KEYS) throw new BadInput("The model's trees use too many features to be scored in the JVM.");
    keyCount = (int) Math.max(count, 1);
    categorical = tables.toArray(new CategoryKeys[0]);
  }

  /** Returns 1 if the row goes right, and otherwise 0. The constructor has put every test's key within bounds. */
  static long goesRight(long test, long[] keys, boolean hasShifts) {
    if (!hasShifts) return test - Platform.getLong(keys, Platform.LONG_ARRAY_OFFSET + (test & LOW_BITS)) >>> 63;
    long key = Platform.getLong(keys, Platform.LONG_ARRAY_OFFSET + (test >>> SHIFT_BITS - 3 & 8L * MAX_KEYS));
    return test - (key << test) >>> 63;
  }

  static void writeKeys(int feature, float value, long[] keys) {
    long key = (long) ordered(value) << 31 | LOW_BITS;
    keys[2 * feature] = value == value ? key : LEAST;
    keys[2 * feature + 1] = value == value ? key : GREATEST;
  }

  void writeCategoryKeys(float[] features, long[] keys) {
    for (CategoryKeys table : categorical) {
      float value = features[table.feature];
      int code = value == value ? (int) value : table.nullCode;
      System.arraycopy(table.byCode, code * table.count, keys, table.first, table.count);
    }
  }

  /** Returns an int that sorts as the float does. No threshold is 0, so the two zeros need not be equal. */
  public static int ordered(float value) {
    int bits = Float.floatToRawIntBits(value);
    return bits ^ bits >> 31 >>> 1;
  }

  /** Gives a bit to each distinct split among these nodes of one feature, and writes their tests. */
  private static void fill(CategoryKeys keys, Nodes nodes, List<Integer> splits, long[] tests) {
    Map<List<Object>, Integer> bits = new HashMap<>();
    List<Integer> distinct = new ArrayList<>();
    for (int node : splits) {
      int first = nodes.firstCodes[node];
      IntBuffer codes = IntBuffer.wrap(nodes.codes, first, nodes.firstCodes[node + 1] - first);
      int bit = bits.computeIfAbsent(Arrays.asList(codes, nodes.missingGoesLeft[node]), absent -> distinct.size());
      if (bit == distinct.size()) distinct.add(node);
      tests[node] = (long) (keys.first + bit / BITS_PER_KEY) << SHIFT_BITS | bit % BITS_PER_KEY;
    }
    keys.count = (distinct.size() - 1) / BITS_PER_KEY + 1;
    keys.byCode = new long[Math.multiplyExact(keys.nullCode + 1, keys.count)];
    Arrays.fill(keys.byCode, 0, keys.count, GUARD);
    for (int bit = 0; bit < distinct.size(); bit++) {
      if (nodes.missingGoesLeft[distinct.get(bit)] != 0) keys.byCode[bit / BITS_PER_KEY] |= maskOf(bit);
    }
    for (int code = 1; code <= keys.nullCode; code++) {
      System.arraycopy(keys.byCode, 0, keys.byCode, code * keys.count, keys.count);
    }
    for (int bit = 0; bit < distinct.size(); bit++) { // the listed codes go the other way than missing values
      int node = distinct.get(bit);
      for (int listed = nodes.firstCodes[node]; listed < nodes.firstCodes[node + 1]; listed++) {
        int place = nodes.codes[listed] * keys.count + bit / BITS_PER_KEY;
        if (nodes.missingGoesLeft[node] != 0) keys.byCode[place] &= ~maskOf(bit);
        else keys.byCode[place] |= maskOf(bit);
      }
    }
  }

  private static long maskOf(int bit) {
    return Long.MIN_VALUE >>> bit % BITS_PER_KEY;
  }
}
