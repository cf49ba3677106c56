package sparkgbdt.scoring.model;

import sparkgbdt.scoring.Decoder;

/** The target statistics of one categorical feature or a combination. The twin of features/target_statistics.py. */
final class Statistic {
  private final int[] members, nullCodes;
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
    int entry = members.length == 1 ? codeOf(0, row.values) : keys.find(keyOf(row.values));
    for (int i = 0; i < width; i++) row.set(first + i, values[entry * width + i]);
  }

  private long keyOf(float[] features) {
    long key = 0;
    for (int member = 0; member < members.length; member++) key = LongIndex.mixed(key + codeOf(member, features));
    return key;
  }

  private int codeOf(int member, float[] features) {
    float value = features[members[member]];
    int code = value == value ? (int) value : nullCodes[member];
    return recodes.length == 0 ? code : recodes[member][code];
  }
}
