package sparkgbdt.scoring.trees;

/** One thread's row on its way through a `Forest`. A feature that is not set keeps its value. */
public final class Walk {
  private final Forest forest;
  private final long[] keys;
  private final int[] places, unfinished;

  public Walk(Forest forest) {
    this.forest = forest;
    keys = new long[forest.splits.keyCount];
    places = new int[forest.trees];
    unfinished = new int[forest.trees];
  }

  public void set(int feature, float value) {
    Splits.writeKeys(feature, value, keys);
  }

  /** Adds the leaves that the row reaches to `sums`, in the order of the trees. `features` are those that were set. */
  public void add(float[] features, float[] sums) {
    forest.splits.writeCategoryKeys(features, keys);
    forest.add(keys, places, unfinished, sums);
  }
}
