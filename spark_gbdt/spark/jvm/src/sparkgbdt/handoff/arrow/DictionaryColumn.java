package sparkgbdt.handoff.arrow;

import java.util.Arrays;
import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.types.UTF8String;

/** Strings, as 32-bit indices into the distinct strings of their block. Those are found in an open hash table. */
final class DictionaryColumn extends Column {
  private static final long MIX = 0x9E3779B97F4A7C15L;
  private static final int KEY_BYTES = 16; // a string's first and last word, and its size, identify it up to here

  final StringColumn dictionary = new StringColumn();
  private final Bytes indices = new Bytes();
  private int[] slots = new int[256]; // an index plus 1, or 0 if the slot is free
  private long[] keys = new long[3 * 64]; // by index: the first word, the last word, and the hash with the size

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    UTF8String value = source.getUTF8String(ordinal);
    indices.addInt(find(value.getBaseObject(), value.getBaseOffset(), value.numBytes()));
  }

  @Override
  void storeNull() {
    indices.addInt(0);
  }

  @Override
  void addRows(UnsafeRow[] rows, int count, int ordinal) {
    for (int index = 0; index < count; index++) {
      UnsafeRow row = rows[index];
      if (row.isNullAt(ordinal)) {
        addNull();
      } else {
        long offsetAndSize = row.getLong(ordinal);
        indices.addInt(find(row.getBaseObject(), row.getBaseOffset() + (offsetAndSize >> 32), (int) offsetAndSize));
        length++;
      }
    }
  }

  /** Returns the string's index, and adds it if it is new. The words overlap, so no byte outside it is read. */
  private int find(Object base, long address, int size) {
    long first = 0;
    long last = 0;
    if (size >= 8) {
      first = Platform.getLong(base, address);
      last = Platform.getLong(base, address + size - 8);
    } else if (size >= 4) {
      first = Platform.getInt(base, address);
      last = Platform.getInt(base, address + size - 4);
    } else {
      for (int at = 0; at < size; at++) first = first << 8 | Platform.getByte(base, address + at) & 0xff;
    }
    long hash = mix(mix(size, first), last);
    for (int at = 8; at < size - 8; at += 8) hash = mix(hash, Platform.getLong(base, address + at));
    long hashAndSize = hash * MIX & 0xFFFFFFFF00000000L | size;
    int slot = firstSlot(hashAndSize);
    for (; slots[slot] != 0; slot = slot + 1 & slots.length - 1) {
      int index = slots[slot] - 1;
      boolean hasKey = keys[3 * index + 2] == hashAndSize && keys[3 * index] == first && keys[3 * index + 1] == last;
      if (hasKey && (size <= KEY_BYTES || dictionary.matches(index, base, address, size))) return index;
    }
    dictionary.add(base, address, size);
    return insert(slot, first, last, hashAndSize);
  }

  private int insert(int slot, long first, long last, long hashAndSize) {
    int index = dictionary.length - 1;
    if (3 * index == keys.length) keys = Arrays.copyOf(keys, 2 * keys.length);
    keys[3 * index] = first;
    keys[3 * index + 1] = last;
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
  void describeValues(Message message) {
    message.addBuffer(indices.view());
  }

  @Override
  void clearValues() {
    indices.size = 0;
    dictionary.clear();
    Arrays.fill(slots, 0);
  }

  /** Counts the hash table too, since the size of a block is what bounds a task's memory. */
  @Override
  long countBytes() {
    return indices.size + dictionary.countBytes() + 40L * dictionary.length;
  }
}
