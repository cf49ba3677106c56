package sparkgbdt.handoff.arrow;

import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import sparkgbdt.handoff.buffers.Bytes;

/** Arrays, as their elements and the offsets at which they end. */
final class ListColumn extends Column {
  private final Bytes offsets = new Bytes();
  private final Column elements;

  ListColumn(Column elements) {
    this.elements = elements;
    offsets.addInt(0);
  }

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    elements.addArray(source.getArray(ordinal));
    offsets.addInt(elements.length);
  }

  @Override
  void storeNull() {
    offsets.addInt(elements.length);
  }

  @Override
  void describeValues(Message message) {
    message.addBuffer(offsets.view());
    elements.describe(message);
  }

  @Override
  void clearValues() {
    offsets.size = 4;
    elements.clear();
  }

  @Override
  long countBytes() {
    return offsets.size + elements.countBytes();
  }
}
