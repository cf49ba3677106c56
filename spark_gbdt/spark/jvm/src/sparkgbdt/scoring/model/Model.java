package sparkgbdt.scoring.model;

/**
 * A model as an executor holds it, for all its tasks: category tables, statistics and trees.
 *
 * <p>Its features are numbered without the slots and statistics that nothing reads, so a wide Vector costs little.
 */
public final class Model {
  /** By column: the ascending slots that are read. A column of single values has the slot 0. */
  public final int[][] slots;
  /** By column, for each of its `slots`. */
  public final Feature[][] features;

  private final double[] origins;
  private final float[] baseMargins;
  private final int inputWidth, width; // the features that come from columns, and those with the derived ones
  private final Statistic[] statistics;
  private final Splits splits;
  private final Forest forest;

  public Model(Decoder message) {
    width = message.number();
    slots = new int[message.number()][];
    features = new Feature[slots.length][];
    int[] tableSizes = new int[width];
    int count = 0;
    for (int column = 0; column < slots.length; column++) {
      slots[column] = message.ints();
      features[column] = new Feature[slots[column].length];
      for (int i = 0; i < slots[column].length; i++) {
        Feature feature = features[column][i] = new Feature(message);
        tableSizes[count++] = feature.table == null ? 0 : feature.table.size();
      }
    }
    inputWidth = count;
    statistics = new Statistic[message.number()];
    for (int i = 0; i < statistics.length; i++) statistics[i] = new Statistic(message);
    origins = message.doubles();
    baseMargins = message.floats();
    Nodes nodes = new Nodes(message);
    long[] tests = new long[nodes.features.length];
    splits = new Splits(nodes, tableSizes, tests);
    forest = new Forest(nodes, tests, splits.hasShifts);
  }

  /** One thread's arrays for scoring a row at a time. */
  public final class Row {
    /** The caller writes the columns' features here, in their order. */
    public final float[] values = new float[width];

    private final int[] lastBits = new int[inputWidth];
    private final long[] keys = new long[splits.keyCount];
    private final int[] places = new int[forest.trees], unfinished = new int[forest.trees];
    private final float[] sums = new float[baseMargins.length];
    private boolean hasSums;

    /** Returns the margins, which are floats unless the model has origins. `offset` is NaN if there is none. */
    public double[] margins(double offset) {
      if (hasChanged()) sumTrees();
      double[] margins = new double[sums.length];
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

    /** Spark copies an expression into a filter on its result, so a row may come twice. Its sums are then known. */
    private boolean hasChanged() {
      int changes = hasSums ? 0 : 1;
      for (int i = 0; i < lastBits.length; i++) {
        int bits = Float.floatToRawIntBits(values[i]);
        changes |= bits ^ lastBits[i];
        lastBits[i] = bits;
      }
      hasSums = true;
      return changes != 0;
    }

    private void sumTrees() {
      for (Statistic statistic : statistics) statistic.derive(values);
      splits.writeKeys(values, keys);
      System.arraycopy(baseMargins, 0, sums, 0, sums.length);
      forest.add(keys, places, unfinished, sums);
    }
  }

  /** Rounds to a float, with 0 for a subnormal one, as a GPU does. */
  public static float flush(double value) {
    return Math.abs(value) < Float.MIN_NORMAL ? 0 : (float) value;
  }
}
