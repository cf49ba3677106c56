package sparkgbdt.scoring.model;

import java.util.Arrays;
import sparkgbdt.scoring.Decoder;
import sparkgbdt.scoring.slices.SlicedForest;
import sparkgbdt.scoring.trees.Forest;
import sparkgbdt.scoring.trees.Nodes;

/**
 * A model as an executor holds it, for all its tasks: category tables, derived features and trees.
 *
 * <p>Its features are numbered without the slots and derived features that nothing reads, so a wide Vector costs little.
 */
public final class Model {
  public final Column[] columns;
  final int width; // the features, with the derived ones
  /** The columns of the timestamps whose exact seconds a formula reads. */
  public final Column[] timestamps;
  final Formula[] formulas;
  final int firstFormula; // the number of the first one's feature
  final Statistic[] statistics;
  final float[] baseMargins;
  public final boolean isSliced; // whether a `Batch` scores its rows together
  private final double[] origins;
  private final int[] tableSizes;
  private final Nodes nodes;
  private Forest forest; // each layout is made when it is first used, since most queries need only one
  private SlicedForest slicedForest;

  public Model(Decoder message) {
    width = message.number();
    columns = new Column[message.number()];
    tableSizes = new int[width];
    for (int index = 0, count = 0; index < columns.length; index++) {
      columns[index] = new Column(message, index, count);
      for (Feature each : columns[index].features) tableSizes[count++] = each.table == null ? 0 : each.table.size();
    }
    firstFormula = message.number();
    formulas = new Formula[message.number()];
    boolean[] isExact = new boolean[width];
    for (int i = 0; i < formulas.length; i++) {
      formulas[i] = new Formula(message);
      formulas[i].listInputs(feature -> {}, feature -> isExact[feature] = true);
    }
    timestamps =
        Arrays.stream(columns).filter(each -> each.slots.length > 0 && isExact[each.first]).toArray(Column[]::new);
    statistics = new Statistic[message.number()];
    for (int i = 0; i < statistics.length; i++) statistics[i] = new Statistic(message);
    origins = message.doubles();
    baseMargins = message.floats();
    nodes = new Nodes(message);
    isSliced = SlicedForest.suits(nodes);
  }

  synchronized Forest forest() {
    if (forest == null) forest = new Forest(nodes, tableSizes);
    return forest;
  }

  synchronized SlicedForest slicedForest() {
    if (slicedForest == null) slicedForest = new SlicedForest(nodes, tableSizes);
    return slicedForest;
  }

  /** Returns a row's margins, which are floats unless the model has origins. `offset` is NaN if there is none. */
  double[] toMargins(float[] sums, double offset) {
    double[] margins = new double[sums.length];
    for (int output = 0; output < sums.length; output++) {
      float sum = sums[output];
      if (origins.length > 0) {
        margins[output] = Row.flush(sum) + origins[output];
        if (offset == offset) margins[output] += offset;
      } else {
        margins[output] = offset == offset ? Row.flush(Row.flush(sum) + Row.flush(offset)) : sum;
      }
    }
    return margins;
  }
}
