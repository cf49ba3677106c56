package sparkgbdt.scoring.slices;

/**
 * The loops over masks. A mask has one bit for each row of a batch, in `words` successive longs, and is named by its
 * position among the masks of one array.
 */
public abstract class Kernels {
  static final int MAX_DEPTH = Byte.SIZE, BLOCK_DEPTH = 4, BLOCK = 1 << BLOCK_DEPTH;

  final int words;

  Kernels(int words) {
    this.words = words;
  }

  /** Returns the rows of a batch. */
  public int rows() {
    return words * Long.SIZE;
  }

  /** Adds to each mask from `lowest` to `highest` the rows of all later ones in that range. */
  abstract void accumulate(long[] masks, int lowest, int highest);

  /** `unions` lists a mask to be written and then its two operands, over and over. */
  abstract void uniteTwo(int[] unions, long[] masks);

  abstract void uniteFour(int[] unions, long[] masks);

  abstract void uniteEight(int[] unions, long[] masks);

  /**
   * Takes all rows through the levels above a tree's blocks. It writes the mask of the rows that reach each place into
   * `reached`, and that of those which turn to the second child at each level into `turns`, last level first.
   */
  abstract void descendToBlocks(int[] tests, int blocks, long[] masks, long[] reached, long[] turns);

  /** Finds the last four turns. */
  abstract void descendBlocks(int[] tests, int blocks, long[] masks, long[] reached, long[] turns);

  /** Transposes the matrices of 8 x 8 bits that the turns hold in each byte. Each byte is then one row's leaf. */
  final void transpose(long[] turns) {
    swap(turns, 4, 0x0F0F0F0F0F0F0F0FL);
    swap(turns, 2, 0x3333333333333333L);
    swap(turns, 1, 0x5555555555555555L);
  }

  /** For each pair of turns at this distance, exchanges the first's high bits with the second's `lowBits`. */
  abstract void swap(long[] turns, int distance, long lowBits);

  /** Returns the position in `turns` of a place above the blocks. */
  static int turnOf(int place, int blocks) {
    return BLOCK_DEPTH - 1 + Integer.numberOfLeadingZeros(place) - Integer.numberOfLeadingZeros(blocks);
  }
}
