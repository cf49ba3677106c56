package sparkgbdt.scoring.model;

/** A hash table from 64-bit values to their positions in an array. It uses linear probing. */
final class LongIndex {
  private final long[] values;
  private final int[] positions; // plus 1, so that 0 is an empty slot

  LongIndex(long[] values) {
    this.values = values;
    positions = new int[countSlots(values.length)];
    for (int position = 0; position < values.length; position++) {
      int slot = findSlot(values[position]);
      if (positions[slot] == 0) positions[slot] = position + 1;
    }
  }

  /** Returns a power of two that leaves at least half of a table's slots empty. */
  static int countSlots(int entries) {
    return 4 * Integer.highestOneBit(entries | 1);
  }

  /** Applies one step of SplitMix64, as backends/hashing.py does. */
  static long mixed(long bits) {
    bits += 0x9E3779B97F4A7C15L;
    bits = (bits ^ bits >>> 30) * 0xBF58476D1CE4E5B9L;
    bits = (bits ^ bits >>> 27) * 0x94D049BB133111EBL;
    return bits ^ bits >>> 31;
  }

  int size() {
    return values.length;
  }

  long get(int position) {
    return values[position];
  }

  /** Returns the value's first position, or `size()` if it is absent. */
  int find(long value) {
    int position = positions[findSlot(value)];
    return position == 0 ? values.length : position - 1;
  }

  private int findSlot(long value) {
    int mask = positions.length - 1, slot = (int) mixed(value) & mask;
    while (positions[slot] != 0 && values[positions[slot] - 1] != value) slot = slot + 1 & mask;
    return slot;
  }
}
