package sparkgbdt.scoring.model;

import java.util.Random;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.array.ByteArrayMethods;
import org.apache.spark.unsafe.hash.Murmur3_x86_32;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.scoring.Decoder;

/** Maps category values to codes. The twin of features/category_table.py. */
final class CategoryTable {
  private static final UTF8String FRACTION = UTF8String.fromString(".0");

  final boolean isText;
  private final boolean dropsFractions, addsFractions; // whether an unseen "1.0" is tried as "1", and the reverse
  private final int unhashed;
  private final LongIndex integers, hashes;
  private final Blake2s hasher;
  private final int[] starts; // of each string in `texts`, and their end
  private final byte[] texts;
  private final int[] codes; // the strings' hash table: a code plus 1, or 0 in an empty slot

  CategoryTable(Decoder message) {
    isText = message.flag();
    dropsFractions = message.flag();
    addsFractions = message.flag();
    integers = new LongIndex(message.longs());
    starts = message.ints();
    texts = message.bytes();
    hasher = new Blake2s(message.bytes());
    hashes = new LongIndex(message.longs());
    unhashed = isText ? starts.length - 1 : integers.size();
    codes = new int[LongIndex.countSlots(starts.length)];
    for (int code = 0; code < starts.length - 1; code++) {
      int length = starts[code + 1] - starts[code];
      codes[findSlot(texts, (long) Platform.BYTE_ARRAY_OFFSET + starts[code], length)] = code + 1;
    }
  }

  /** Returns the number of known values, which is also the code of all unseen ones. */
  int size() {
    return unhashed + hashes.size();
  }

  /** Returns one of the values that are not hashed, or null if there is none. */
  Object pick(Random random) {
    if (unhashed == 0) return null;
    int code = random.nextInt(unhashed);
    return isText ? UTF8String.fromBytes(texts, starts[code], starts[code + 1] - starts[code]) : integers.get(code);
  }

  int lookUp(long value) {
    int code = integers.find(value);
    return code < unhashed || hashes.size() == 0 ? code : unhashed + hashes.find(hasher.hash(value));
  }

  /** An unseen whole number is looked up in its other spelling too, as in features/encoders/whole_numbers.py. */
  int lookUp(UTF8String value) {
    int code = lookUpExactly(value);
    if (code < size() || !dropsFractions) return code;
    if (!value.endsWith(FRACTION)) {
      return addsFractions && isInteger(value) ? lookUpExactly(UTF8String.concat(value, FRACTION)) : code;
    }
    UTF8String whole = UTF8String.fromBytes(value.getBytes(), 0, value.numBytes() - FRACTION.numBytes());
    return isInteger(whole) ? lookUpExactly(whole) : code;
  }

  private static boolean isInteger(UTF8String text) {
    byte[] bytes = text.getBytes();
    int first = bytes.length > 0 && bytes[0] == '-' ? 1 : 0, end = first;
    while (end < bytes.length && bytes[end] >= '0' && bytes[end] <= '9') end++;
    return end > first && end == bytes.length;
  }

  private int lookUpExactly(UTF8String value) {
    int code = codes[findSlot(value.getBaseObject(), value.getBaseOffset(), value.numBytes())] - 1;
    if (code >= 0) return code;
    return hashes.size() == 0 ? unhashed : unhashed + hashes.find(hasher.hash(value.getBytes()));
  }

  /** Returns the slot that holds the string at this place in memory, or else the empty slot where it would go. */
  private int findSlot(Object base, long offset, int length) {
    int mask = codes.length - 1, slot = Murmur3_x86_32.hashUnsafeBytes2(base, offset, length, 0) & mask;
    for (int next; (next = codes[slot]) != 0; slot = slot + 1 & mask) {
      long start = (long) Platform.BYTE_ARRAY_OFFSET + starts[next - 1];
      boolean hasLength = starts[next] - starts[next - 1] == length;
      if (hasLength && ByteArrayMethods.arrayEquals(base, offset, texts, start, length)) break;
    }
    return slot;
  }
}
