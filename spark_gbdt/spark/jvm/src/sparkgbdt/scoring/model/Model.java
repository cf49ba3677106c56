package sparkgbdt.scoring.model;

/**
 * A model as an executor holds it, for all its tasks: category tables, statistics and trees.
 *
 * <p>Its features are numbered without the slots and statistics that nothing reads, so a wide Vector costs little.
 */
public final class Model {
  public final Column[] columns;
  final int width; // the features, with the derived ones
  final Statistic[] statistics;
  final double[] origins;
  final float[] baseMargins;
  final Splits splits;
  final Forest forest;

  public Model(Decoder message) {
    width = message.number();
    columns = new Column[message.number()];
    int[] tableSizes = new int[width];
    for (int index = 0, count = 0; index < columns.length; index++) {
      columns[index] = new Column(message, index, count);
      for (Feature each : columns[index].features) tableSizes[count++] = each.table == null ? 0 : each.table.size();
    }
    statistics = new Statistic[message.number()];
    for (int i = 0; i < statistics.length; i++) statistics[i] = new Statistic(message);
    origins = message.doubles();
    baseMargins = message.floats();
    Nodes nodes = new Nodes(message);
    long[] tests = new long[nodes.features.length];
    splits = new Splits(nodes, tableSizes, tests);
    forest = new Forest(nodes, tests, splits.hasShifts);
  }
}
