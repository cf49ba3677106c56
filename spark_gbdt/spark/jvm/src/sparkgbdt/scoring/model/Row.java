package sparkgbdt.scoring.model;

/**
 * One thread's features, which it overwrites for each row and then scores. A feature that is not set keeps its value,
 * so a sparse Vector costs only its entries.
 */
public final class Row {
  public final Model model;
  /** By column: the ascending positions among its slots that may not stand for 0, or null if that is any of them. */
  public final int[][] entries;

  final float[] values;
  private final long[] keys;
  private final int[] places, unfinished;
  private final float[] sums;
  private int changes = 1; // not 0 if a feature has changed since `sums` were computed

  public Row(Model model) {
    this.model = model;
    entries = new int[model.columns.length][];
    values = new float[model.width];
    keys = new long[model.splits.keyCount];
    places = new int[model.forest.trees];
    unfinished = new int[places.length];
    sums = new float[model.baseMargins.length];
  }

  public void set(int feature, float value) {
    changes |= Float.floatToRawIntBits(value) ^ Float.floatToRawIntBits(values[feature]);
    values[feature] = value;
    Splits.writeKeys(feature, value, keys);
  }

  public void setMissing(Column column) {
    entries[column.index] = null;
    for (int i = 0; i < column.slots.length; i++) set(column.first + i, Float.NaN);
  }

  /** Returns the margins, which are floats unless the model has origins. `offset` is NaN if there is none. */
  public double[] margins(double offset) {
    if (changes != 0) sumTrees(); // Spark may copy an expression into a filter on its result, so a row may come twice
    double[] margins = new double[sums.length], origins = model.origins;
    for (int output = 0; output < sums.length; output++) {
      float sum = sums[output];
      if (origins.length > 0) {
        margins[output] = flush(sum) + origins[output];
        if (offset == offset) margins[output] += offset;
      } else {
        margins[output] = offset == offset ? flush(flush(sum) + flush(offset)) : sum;
      }
    }
    return margins;
  }

  /** Rounds to a float, with 0 for a subnormal one, as a GPU does. */
  public static float flush(double value) {
    return Math.abs(value) < Float.MIN_NORMAL ? 0 : (float) value;
  }

  /** Walks the trees with the features as they are. */
  public void sumTrees() {
    for (Statistic statistic : model.statistics) statistic.derive(this);
    model.splits.writeCategoryKeys(values, keys);
    System.arraycopy(model.baseMargins, 0, sums, 0, sums.length);
    model.forest.add(keys, places, unfinished, sums);
    changes = 0;
  }
}
