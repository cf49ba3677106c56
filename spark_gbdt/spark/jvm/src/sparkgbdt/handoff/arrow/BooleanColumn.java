package sparkgbdt.handoff.arrow;

import java.util.BitSet;
import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;

/** Booleans, as one bit each. */
final class BooleanColumn extends Column {
  private final BitSet values = new BitSet();

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    if (source.getBoolean(ordinal)) values.set(length);
  }

  @Override
  void storeNull() {}

  @Override
  void describeValues(Message message) {
    message.addBuffer(toBuffer(values, length));
  }

  @Override
  void clearValues() {
    values.clear();
  }

  @Override
  long countBytes() {
    return length / 4;
  }
}
