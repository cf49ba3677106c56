package sparkgbdt.scoring.input;

import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.model.Feature;

/** Encodes one task's column of strings, and remembers the results of short ones, since most of them come again. */
final class TextCache {
  static final int KEY_WORDS = 3;
  private static final int ENTRY_WORDS = KEY_WORDS + 1, MAX_BYTES = KEY_WORDS * Long.BYTES;

  private final ValueReader reader;
  private final Feature feature;
  private final long[] entries; // each is a string's bytes, and then a word of its size plus 1 and its result
  private final int mask;

  /** `size` is a power of two. A string has one place among so many, and displaces the one that is there. */
  TextCache(ValueReader reader, Feature feature, int size) {
    this.reader = reader;
    this.feature = feature;
    entries = new long[size * ENTRY_WORDS];
    mask = size - 1;
  }

  void read(BinaryRows rows, int field, float[] out) {
    for (int row = 0; row < rows.count; row++) out[row] = rows.isNull(row, field) ? Float.NaN : read(rows, row, field);
  }

  /** The key includes the padding of the string's last word, which is why the size is compared too. */
  private float read(BinaryRows rows, int row, int field) {
    long[] words = rows.words;
    long place = words[rows.find(row, field)], size = (int) place;
    if (size > MAX_BYTES) return reader.encode(rows.get(row), field, feature);
    long offset = BinaryRows.offsetOf(rows.starts[row]) + (place >>> 32);
    long first = Platform.getLong(words, offset) & -size >> 63;
    long second = Platform.getLong(words, offset + 8) & 8 - size >> 63;
    long third = Platform.getLong(words, offset + 16) & 16 - size >> 63;
    long hash = first * 0x9E3779B97F4A7C15L + second * 0xBF58476D1CE4E5B9L + third * 0x94D049BB133111EBL;
    int at = ((int) ((hash ^ hash >>> 32) * 0x9E3779B97F4A7C15L >>> 40) & mask) * ENTRY_WORDS;
    long differences = entries[at] ^ first | entries[at + 1] ^ second | entries[at + 2] ^ third;
    if ((differences | entries[at + 3] >>> 32 ^ size + 1) != 0) {
      float result = reader.encode(rows.get(row), field, feature);
      entries[at] = first;
      entries[at + 1] = second;
      entries[at + 2] = third;
      entries[at + 3] = size + 1 << 32 | Float.floatToRawIntBits(result) & 0xFFFFFFFFL;
    }
    return Float.intBitsToFloat((int) entries[at + 3]);
  }
}
