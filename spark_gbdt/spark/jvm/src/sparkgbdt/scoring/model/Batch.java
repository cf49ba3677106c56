package sparkgbdt.scoring.model;

import java.util.Arrays;
import sparkgbdt.scoring.OutOfLine;
import sparkgbdt.scoring.slices.KernelChoice;
import sparkgbdt.scoring.slices.Kernels;
import sparkgbdt.scoring.slices.SlicedRows;

/** One thread's rows, which are scored together if the trees gain from that, and otherwise as they come. */
public final class Batch {
  public final Kernels kernels;
  /** Holds the features of the row that `add` takes. */
  public final Row row;
  private final SlicedRows sliced; // or null
  private final double[] offsets;
  private final double[][] margins;
  private final float[] sums;

  /** Takes up to `kernels.rows()` rows. */
  public Batch(Model model, Kernels kernels) {
    this.kernels = kernels;
    sums = new float[model.baseMargins.length];
    sliced = model.isSliced ? new SlicedRows(model.slicedForest(), kernels, sums.length) : null;
    row = new Row(model, sliced == null);
    offsets = new double[kernels.rows()];
    margins = new double[kernels.rows()][];
  }

  /** Puts `row` at this position. `offset` is NaN if there is none. */
  public void add(int position, double offset) {
    if (sliced == null) {
      margins[position] = row.margins(offset);
    } else {
      row.deriveStatistics();
      sliced.set(position, row.values);
      offsets[position] = offset;
    }
  }

  /** Returns the margins by position, of which the first `count` are those of the rows that were just added. */
  public double[][] score(int count) {
    if (sliced == null) return margins;
    Model model = row.model;
    for (int output = 0; output < sums.length; output++) Arrays.fill(sliced.sums[output], model.baseMargins[output]);
    long start = System.nanoTime();
    OutOfLine.run(() -> sliced.add(count));
    KernelChoice.noteWork(System.nanoTime() - start);
    for (int position = 0; position < count; position++) {
      for (int output = 0; output < sums.length; output++) sums[output] = sliced.sums[output][position];
      margins[position] = model.toMargins(sums, offsets[position]);
    }
    return margins;
  }
}
