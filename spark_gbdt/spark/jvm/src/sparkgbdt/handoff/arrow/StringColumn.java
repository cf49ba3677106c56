package sparkgbdt.handoff.arrow;

import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.array.ByteArrayMethods;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.handoff.buffers.Bytes;

/** Strings, as their bytes and the offsets at which they end. A collation changes nothing. */
final class StringColumn extends Column {
  private final Bytes offsets = new Bytes();
  private final Bytes text = new Bytes();

  StringColumn() {
    offsets.addInt(0);
  }

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    UTF8String value = source.getUTF8String(ordinal);
    store(value.getBaseObject(), value.getBaseOffset(), value.numBytes());
  }

  @Override
  void storeNull() {
    offsets.addInt(text.size);
  }

  void add(Object base, long address, int size) {
    store(base, address, size);
    length++;
  }

  private void store(Object base, long address, int size) {
    text.add(base, address, size);
    offsets.addInt(text.size);
  }

  /** Returns whether string number `index`, which has `size` bytes, equals the bytes at that address. */
  boolean matches(int index, Object base, long address, int size) {
    long start = Platform.BYTE_ARRAY_OFFSET + (long) offsets.getInt(index);
    return ByteArrayMethods.arrayEquals(text.data, start, base, address, size);
  }

  @Override
  void describeValues(Message message) {
    message.addBuffer(offsets.view());
    message.addBuffer(text.view());
  }

  @Override
  void clearValues() {
    offsets.size = 4;
    text.size = 0;
  }

  @Override
  long countBytes() {
    return (long) offsets.size + text.size;
  }
}
