package sparkgbdt.scoring.model;

import sparkgbdt.scoring.Decoder;

/** The target statistics of one categorical feature or a combination. The twin of features/target_statistics.py. */
final class Statistic {
  final int[] members;
  private final int[] nullCodes;
  private final int[][] recodes; // by member; none if the codes have not changed
  private final LongIndex keys;
  private final int first, width; // the derived features that it writes
  private final float[] values; // (entries, width)

  Statistic(Decoder message) {
    members = message.ints();
    nullCodes = message.ints();
    recodes = new int[message.number()][];
    for (int member = 0; member < recodes.length; member++) recodes[member] = message.ints();
    keys = new LongIndex(message.longs());
    first = message.number();
    width = message.number();
    values = message.floats();
  }

  /** Reads the members' codes from a row's features, and writes the derived features there. */
  void derive(Row row) {
    int entry = members.length == 1 ? codeOf(0, row.values[members[0]]) : keys.find(keyOf(row.values));
    for (int i = 0; i < width; i++) row.set(first + i, values[entry * width + i]);
  }

  /** Does the same for the first `rows` rows of a batch, whose features are columns. `entries` is scratch. */
  void derive(float[][] features, int rows, int[] entries) {
    if (members.length == 1) findCodes(features[members[0]], rows, entries);
    else findKeys(features, rows, entries);
    for (int i = 0; i < width; i++) gather(entries, rows, i, features[first + i]);
  }

  private void findCodes(float[] codes, int rows, int[] entries) {
    for (int row = 0; row < rows; row++) entries[row] = codeOf(0, codes[row]);
  }

  private void findKeys(float[][] features, int rows, int[] entries) {
    for (int row = 0; row < rows; row++) {
      long key = 0;
      for (int member = 0; member < members.length; member++) key = mix(key, member, features[members[member]][row]);
      entries[row] = keys.find(key);
    }
  }

  private void gather(int[] entries, int rows, int derived, float[] out) {
    for (int row = 0; row < rows; row++) out[row] = values[entries[row] * width + derived];
  }

  private long keyOf(float[] features) {
    long key = 0;
    for (int member = 0; member < members.length; member++) key = mix(key, member, features[members[member]]);
    return key;
  }

  private long mix(long key, int member, float value) {
    return LongIndex.mixed(key + codeOf(member, value));
  }

  private int codeOf(int member, float value) {
    int code = value == value ? (int) value : nullCodes[member];
    return recodes.length == 0 ? code : recodes[member][code];
  }
}
