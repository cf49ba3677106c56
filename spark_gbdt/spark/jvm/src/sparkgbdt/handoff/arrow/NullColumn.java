package sparkgbdt.handoff.arrow;

import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;

/** A column of the type `void`, which has no buffers. */
final class NullColumn extends Column {
  @Override
  void storeValue(SpecializedGetters source, int ordinal) {}

  @Override
  void storeNull() {}

  @Override
  void describe(Message message) {
    message.addNode(length, length);
  }

  @Override
  void describeValues(Message message) {}

  @Override
  void clearValues() {}

  @Override
  long countBytes() {
    return length / 8;
  }
}
