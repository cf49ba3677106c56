package sparkgbdt.scoring.input;

import java.util.Arrays;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.model.Batch;

/**
 * A batch of rows in Spark's binary form, one after another in one reused array. A row has a null bit for each field,
 * then a word for each field, and then the values that do not fit a word. Their words hold an offset and a size.
 */
public final class BinaryRows {
  private static final int SLACK = TextCache.KEY_WORDS; // which may be read after the last row

  /** The words of a row's null bits. */
  public final int header;
  /** By row: its first word, and then the end of the last row. */
  public final int[] starts = new int[Batch.ROWS + 1];
  public long[] words = {};
  public int count;
  private final UnsafeRow view;

  public BinaryRows(int fields) {
    header = UnsafeRow.calculateBitSetWidthInBytes(fields) / Long.BYTES;
    view = new UnsafeRow(fields);
  }

  /** Returns the offset that `Platform` takes for a word. */
  public static long offsetOf(int word) {
    return Platform.LONG_ARRAY_OFFSET + 8L * word;
  }

  public void add(UnsafeRow row) {
    int start = starts[count], end = start + (row.getSizeInBytes() + 7 >>> 3);
    reserve(end);
    row.writeToMemory(words, offsetOf(start));
    starts[++count] = end;
  }

  /** Makes room for the words before `end`. It may replace `words`. */
  public void reserve(int end) {
    if (end + SLACK > words.length) words = Arrays.copyOf(words, Math.addExact(end + SLACK, end / 2));
  }

  /** Returns a row that is valid until the next call. */
  public UnsafeRow get(int row) {
    view.pointTo(words, offsetOf(starts[row]), 8 * (starts[row + 1] - starts[row]));
    return view;
  }

  public boolean isNull(int row, int field) {
    return (words[starts[row] + (field >> 6)] >>> field & 1) != 0;
  }

  /** Returns the position of a field's word. */
  public int find(int row, int field) {
    return starts[row] + header + field;
  }
}
