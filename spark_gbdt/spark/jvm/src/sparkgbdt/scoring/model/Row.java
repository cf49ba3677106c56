package sparkgbdt.scoring.model;

import sparkgbdt.scoring.trees.Walk;

/**
 * One thread's features, which it overwrites for each row and then scores. A feature that is not set keeps its value,
 * so a sparse Vector costs only its entries.
 */
public final class Row {
  public final Model model;
  /** By column: the ascending positions among its slots that may not stand for 0, or null if that is any of them. */
  public final int[][] entries;

  final float[] values;
  private final double[] seconds; // by feature, for the model's `timestamps`
  private final Walk walk; // null if a `Batch` takes the features through the trees
  private final float[] sums;
  private int changes = 1; // not 0 if a feature has changed since `sums` were computed

  public Row(Model model) {
    this(model, true);
  }

  Row(Model model, boolean walks) {
    this.model = model;
    entries = new int[model.columns.length][];
    values = new float[model.width];
    seconds = new double[model.timestamps.length > 0 ? model.width : 0];
    walk = walks ? new Walk(model.forest()) : null;
    sums = new float[model.baseMargins.length];
  }

  public void set(int feature, float value) {
    changes |= Float.floatToRawIntBits(value) ^ Float.floatToRawIntBits(values[feature]);
    values[feature] = value;
    if (walk != null) walk.set(feature, value);
  }

  /** Sets the exact value of one of the model's `timestamps`. */
  public void setSeconds(Column column, double value) {
    if (Double.compare(value, seconds[column.first]) != 0) changes = 1;
    seconds[column.first] = value;
  }

  public void setMissing(Column column) {
    entries[column.index] = null;
    for (int i = 0; i < column.slots.length; i++) set(column.first + i, Float.NaN);
  }

  /** Returns the margins. `offset` is NaN if there is none. */
  public double[] margins(double offset) {
    if (changes != 0) sumTrees(); // Spark may copy an expression into a filter on its result, so a row may come twice
    return model.toMargins(sums, offset);
  }

  /** Rounds to a float, with 0 for a subnormal one, as a GPU does. */
  public static float flush(double value) {
    return Math.abs(value) < Float.MIN_NORMAL ? 0 : (float) value;
  }

  /** Walks the trees with the features as they are. */
  public void sumTrees() {
    Formula[] formulas = model.formulas;
    for (int i = 0; i < formulas.length; i++) set(model.firstFormula + i, (float) formulas[i].compute(values, seconds));
    for (Statistic statistic : model.statistics) statistic.derive(this);
    System.arraycopy(model.baseMargins, 0, sums, 0, sums.length);
    walk.add(values, sums);
    changes = 0;
  }
}
