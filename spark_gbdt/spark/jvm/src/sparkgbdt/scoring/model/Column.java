package sparkgbdt.scoring.model;

import java.util.Arrays;
import sparkgbdt.scoring.Decoder;

/** The features that a model reads from one input column. */
public final class Column {
  /** The column's position, and the number of its first feature. */
  public final int index, first;
  /** The ascending slots that are read. A column of single values has the slot 0. */
  public final int[] slots;
  /** For each of `slots`. */
  public final Feature[] features;

  private final LongIndex positions;

  Column(Decoder message, int index, int first) {
    this.index = index;
    this.first = first;
    slots = message.ints();
    features = new Feature[slots.length];
    for (int i = 0; i < slots.length; i++) features[i] = new Feature(message);
    positions = new LongIndex(Arrays.stream(slots).asLongStream().toArray());
  }

  /** Returns a slot's position in `slots`, or their number if it is not read. */
  public int find(int slot) {
    return positions.find(slot);
  }
}
