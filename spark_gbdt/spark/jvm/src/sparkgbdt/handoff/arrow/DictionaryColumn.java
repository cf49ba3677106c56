package sparkgbdt.handoff.arrow;

import java.util.Arrays;
import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.handoff.buffers.Slab;

/** Strings, as 32-bit indices into the distinct strings of their block. Those are found in an open hash table. */
final class DictionaryColumn extends FixedWidthColumn {
  private static final long MIX = 0x9E3779B97F4A7C15L;
  private static final int KEY_BYTES = 16; // a string's first two words and its size identify it up to here
  private static final long[] MASKS = new long[2 * KEY_BYTES + 2]; // by size, the string's bits in those words

  static {
    for (int size = 1; size <= KEY_BYTES; size++) {
      MASKS[2 * size] = -1L >>> 64 - 8 * Math.min(size, 8);
      MASKS[2 * size + 1] = size > 8 ? -1L >>> 128 - 8 * size : 0;
    }
  }

  final StringColumn dictionary = new StringColumn();
  private int[] slots = new int[256]; // an index plus 1, or 0 if the slot is free
  private long[] keys = new long[3 * 64]; // by index: the first word, the second, and the hash with the size
  private long[] copy = new long[2]; // of a string that does not come from a tile

  DictionaryColumn(Slab slab) {
    super(4, slab);
  }

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    UTF8String value = source.getUTF8String(ordinal);
    int size = value.numBytes();
    if (size > 8L * copy.length) copy = new long[size / 8 + 1];
    value.writeToMemory(copy, Platform.LONG_ARRAY_OFFSET);
    long to = values.extend(4);
    Platform.putInt(values.data, to, find(copy, 0, size));
  }

  @Override
  void addRows(Tile tile, int ordinal) {
    long[] places = tile.readLongs(ordinal); // each has the string's offset in its row, and its size
    for (int row = 0; row < tile.count; row++) {
      int at = tile.starts[row] + (int) (places[row] >>> 35);
      tile.ints[row] = tile.isNull(row, ordinal) ? 0 : find(tile.words, at, (int) places[row]);
    }
    values.add(tile.ints, Platform.INT_ARRAY_OFFSET, 4L * tile.count);
    countRows(tile, ordinal);
  }

  /** Returns the index of the string that starts at word `at`, and adds it if it is new. */
  private int find(long[] words, int at, int size) {
    int masks = 2 * Math.min(size, KEY_BYTES);
    long first = words[at] & MASKS[masks];
    long second = words[at + 1] & MASKS[masks + 1];
    long hash = mix(mix(size, first), second);
    if (size > KEY_BYTES) hash = mixRest(hash, words, at, size);
    long hashAndSize = hash * MIX & 0xFFFFFFFF00000000L | size;
    int slot = firstSlot(hashAndSize);
    for (; slots[slot] != 0; slot = slot + 1 & slots.length - 1) {
      int index = slots[slot] - 1;
      long difference = keys[3 * index] ^ first | keys[3 * index + 1] ^ second | keys[3 * index + 2] ^ hashAndSize;
      if (difference == 0 && (size <= KEY_BYTES || dictionary.matches(index, words, Tile.addressOf(at), size))) {
        return index;
      }
    }
    dictionary.add(words, Tile.addressOf(at), size);
    return insert(slot, first, second, hashAndSize);
  }

  /** Mixes in the bytes that follow the first two words. */
  private static long mixRest(long start, long[] words, int at, int size) {
    int last = at + (size - 1) / 8;
    long hash = start;
    for (int word = at + 2; word < last; word++) hash = mix(hash, words[word]);
    return mix(hash, words[last] & MASKS[2 * ((size - 1) % 8 + 1)]);
  }

  private int insert(int slot, long first, long second, long hashAndSize) {
    int index = dictionary.length - 1;
    if (3 * index == keys.length) keys = Arrays.copyOf(keys, 2 * keys.length);
    keys[3 * index] = first;
    keys[3 * index + 1] = second;
    keys[3 * index + 2] = hashAndSize;
    slots[slot] = index + 1;
    if (4 * index > slots.length) growSlots();
    return index;
  }

  private void growSlots() {
    slots = new int[2 * slots.length];
    for (int index = 0; index < dictionary.length; index++) {
      int slot = firstSlot(keys[3 * index + 2]);
      while (slots[slot] != 0) slot = slot + 1 & slots.length - 1;
      slots[slot] = index + 1;
    }
  }

  private int firstSlot(long hashAndSize) {
    return (int) ((hashAndSize >>> 32) * slots.length >>> 32);
  }

  private static long mix(long hash, long word) {
    long product = (hash ^ word) * MIX;
    return product ^ product >>> 32;
  }

  @Override
  void clearValues() {
    values.clear();
    dictionary.clear();
    Arrays.fill(slots, 0);
  }

  /** Counts the hash table too, since the size of a block is what bounds a task's memory. */
  @Override
  long countBytes() {
    return values.countBytes() + dictionary.countBytes() + 40L * dictionary.length;
  }
}
