package sparkgbdt.scoring.model;

import java.util.Arrays;
import java.util.function.IntConsumer;
import java.util.stream.IntStream;
import sparkgbdt.scoring.slices.Kernels;
import sparkgbdt.scoring.slices.SlicedRows;

/** One thread's rows as a column for each feature, for a model whose trees are sliced. */
public final class Batch {
  public static final int ROWS = 512;

  /** By feature and row. The features that are only checked share one array. */
  public final float[][] features;
  /** By feature and row, for the model's `timestamps`. */
  public final double[][] seconds;
  /** Holds the features that `take` takes. */
  public final Row row;
  private final Model model;
  private final int[][] used; // by column: its features that a tree, a formula or a statistic reads
  private final int[] entries = new int[ROWS];
  private final double[][] scratch; // for formulas
  private final float[] sums;
  private SlicedRows sliced;

  public Batch(Model model) {
    this.model = model;
    row = new Row(model, false);
    sums = new float[model.baseMargins.length];
    float[] unused = new float[ROWS];
    features = new float[model.width][];
    Arrays.fill(features, unused);
    for (int feature : model.slicedForest().features()) features[feature] = new float[ROWS];
    IntConsumer use = feature -> {
      if (features[feature] == unused) features[feature] = new float[ROWS];
    };
    for (Statistic statistic : model.statistics) Arrays.stream(statistic.members).forEach(use);
    seconds = new double[model.timestamps.length > 0 ? model.width : 0][];
    for (Formula formula : model.formulas) formula.listInputs(use, feature -> seconds[feature] = new double[ROWS]);
    scratch = new double[Arrays.stream(model.formulas).mapToInt(Formula::countLevels).max().orElse(0)][ROWS];
    used = new int[model.columns.length][];
    for (Column column : model.columns) {
      IntStream all = IntStream.range(column.first, column.first + column.slots.length);
      used[column.index] = all.filter(feature -> features[feature] != unused).toArray();
    }
  }

  /** Copies a column's features from `row` to this position. */
  public void take(Column column, int position) {
    for (int feature : used[column.index]) features[feature][position] = row.values[feature];
  }

  /** Writes the margins of the first `count` rows. An offset is NaN if there is none. */
  public void score(int count, Kernels kernels, double[] offsets, double[][] margins) {
    for (int i = 0; i < model.formulas.length; i++) {
      narrow(model.formulas[i].compute(features, seconds, count, scratch, 0), count, features[model.firstFormula + i]);
    }
    for (Statistic statistic : model.statistics) statistic.derive(features, count, entries);
    if (sliced == null || sliced.kernels != kernels) {
      sliced = new SlicedRows(model.slicedForest(), kernels, sums.length);
    }
    for (int first = 0; first < count; first += kernels.rows()) {
      int rows = Math.min(kernels.rows(), count - first);
      for (int output = 0; output < sums.length; output++) Arrays.fill(sliced.sums[output], model.baseMargins[output]);
      sliced.add(features, first, rows);
      writeMargins(first, rows, offsets, margins);
    }
  }

  private static void narrow(double[] values, int rows, float[] out) {
    for (int row = 0; row < rows; row++) out[row] = (float) values[row];
  }

  private void writeMargins(int first, int rows, double[] offsets, double[][] margins) {
    for (int at = 0; at < rows; at++) {
      for (int output = 0; output < sums.length; output++) sums[output] = sliced.sums[output][at];
      margins[first + at] = model.toMargins(sums, offsets[first + at]);
    }
  }
}
