package sparkgbdt.handoff.arrow;

import java.util.Arrays;
import java.util.BitSet;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.unsafe.Platform;

/**
 * Copies of a few rows, which fit the CPU's cache and are read column by column. Spark reuses its own row.
 *
 * <p>An UnsafeRow consists of 64-bit words: the null bits, one word for each field, and then the longer values. The
 * loops over them are small and have no branch, so the JVM compiles them early, and once for all tables.
 */
public final class Tile {
  static final int ROWS = 128;

  private static final int FULL_WORDS = 32 << 10;

  final int[] starts = new int[ROWS]; // each row's first word
  final int[] ints = new int[ROWS]; // this and `longs` are for the column that is being read
  final long[] longs = new long[2 * ROWS];
  long[] words = new long[FULL_WORDS / 4];
  int count;

  private final long[] anyNull; // the null bits of all rows, joined by "or"
  private final UnsafeRow view;
  private int used;

  public Tile(int fields) {
    anyNull = new long[(fields + 63) / 64];
    view = new UnsafeRow(fields);
  }

  public boolean isFull() {
    return count == ROWS | used >= FULL_WORDS;
  }

  public void add(UnsafeRow row) {
    int end = used + (row.getSizeInBytes() + 7 >>> 3);
    if (end + 2 > words.length) grow(end + 2); // a dictionary reads two words of any string, however short
    Platform.copyMemory(row.getBaseObject(), row.getBaseOffset(), words, addressOf(used), row.getSizeInBytes());
    starts[count++] = used;
    used = end;
  }

  private void grow(int needed) {
    words = Arrays.copyOf(words, Math.max(needed, Math.min(2 * words.length, 2 * FULL_WORDS)));
  }

  /** Prepares the rows that were added for reading. */
  void seal() {
    for (int word = 0; word < anyNull.length; word++) anyNull[word] = joinBits(word);
  }

  private long joinBits(int word) {
    long bits = 0;
    for (int row = 0; row < count; row++) bits |= words[starts[row] + word];
    return bits;
  }

  void clear() {
    count = used = 0;
  }

  /** Puts each row's word for a field into `longs`. */
  long[] readLongs(int ordinal) {
    int field = anyNull.length + ordinal;
    for (int row = 0; row < count; row++) longs[row] = words[starts[row] + field];
    return longs;
  }

  /** Puts the low half of each row's word for a field into `ints`. */
  int[] readInts(int ordinal) {
    int field = anyNull.length + ordinal;
    for (int row = 0; row < count; row++) ints[row] = (int) words[starts[row] + field];
    return ints;
  }

  boolean hasNull(int ordinal) {
    return (anyNull[ordinal >>> 6] & 1L << ordinal) != 0;
  }

  boolean isNull(int row, int ordinal) {
    return (words[starts[row] + (ordinal >>> 6)] & 1L << ordinal) != 0;
  }

  /** Sets the bit of each row whose field is null. The first row has the bit `first`. */
  void markNulls(int ordinal, BitSet nulls, int first) {
    for (int row = 0; row < count; row++) {
      if (isNull(row, ordinal)) nulls.set(first + row);
    }
  }

  /** Returns a row, which is valid until the next call. */
  UnsafeRow getRow(int row) {
    view.pointTo(words, addressOf(starts[row]), 8 * ((row + 1 < count ? starts[row + 1] : used) - starts[row]));
    return view;
  }

  static long addressOf(int word) {
    return Platform.LONG_ARRAY_OFFSET + 8L * word;
  }
}
