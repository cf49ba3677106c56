package sparkgbdt.handoff.arrow;

import sparkgbdt.handoff.buffers.Pages;
import sparkgbdt.handoff.buffers.Slab;

/** A column that has one buffer, with the same number of bytes for each value. */
abstract class FixedWidthColumn extends Column {
  final int width;
  final Pages values;

  FixedWidthColumn(int width, Slab slab) {
    this.width = width;
    values = new Pages(slab);
  }

  @Override
  final void storeNull() {
    values.addZero(width);
  }

  @Override
  final void describeValues(Message message) {
    message.addBuffer(values.view());
  }

  @Override
  void clearValues() {
    values.clear();
  }

  @Override
  long countBytes() {
    return values.countBytes();
  }
}
