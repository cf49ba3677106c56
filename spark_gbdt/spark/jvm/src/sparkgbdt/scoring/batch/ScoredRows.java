package sparkgbdt.scoring.batch;

import java.util.Iterator;
import java.util.NoSuchElementException;
import java.util.function.Supplier;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.BadInput;
import sparkgbdt.scoring.OutOfLine;
import sparkgbdt.scoring.input.BinaryRows;
import sparkgbdt.scoring.model.Batch;
import sparkgbdt.scoring.sql.RowFunction;

/**
 * A task's scored rows. It reads a batch ahead, which no later operator can tell: an error is raised only when its row
 * is due, and `input_file_name()` stays that of the row.
 */
public final class ScoredRows implements Iterator<InternalRow> {
  private static final int MAX_WORDS = 1 << 19; // a batch ends once its rows take 4 MB

  private final Iterator<InternalRow> input;
  private final Supplier<BatchScorer> open;
  private final InputFiles files = new InputFiles();
  private final BinaryRows rows;
  private final RowWriter writer;
  private final Runnable advance = this::advance;
  private BatchScorer scorer;
  private int position;
  private Exception error; // of the row after the batch
  private boolean hasEnded;

  /** `open` may wait. It is called after the first batch has been read, so that the JIT is at work on the input. */
  public ScoredRows(Iterator<InternalRow> input, RowLayout layout, Supplier<BatchScorer> open) {
    this.input = input;
    this.open = open;
    rows = new BinaryRows(layout.inputFields);
    writer = new RowWriter(layout);
  }

  @Override
  public boolean hasNext() {
    if (position == rows.count) OutOfLine.run(advance);
    return position < rows.count;
  }

  @Override
  public InternalRow next() {
    if (!hasNext()) throw new NoSuchElementException();
    files.show(position);
    return writer.rows.get(position++);
  }

  /** Scores the next batch, which is empty at the end. */
  private void advance() {
    position = rows.count = 0;
    files.resume();
    try {
      if (!hasEnded) hasEnded = !readRows();
    } catch (Exception caught) {
      fail(caught);
    }
    files.pause();
    if (rows.count > 0) {
      if (scorer == null) scorer = open.get();
      Exception refusal = scorer.score(rows);
      if (refusal != null) fail(refusal);
      writer.write(rows, scorer.margins);
    }
    if (rows.count > 0 || error == null) return;
    if (error instanceof BadInput) RowFunction.raise((BadInput) error);
    Platform.throwException(error);
  }

  /** Fills the batch, and returns whether the input may have more. */
  private boolean readRows() {
    while (rows.count < Batch.ROWS && rows.starts[rows.count] < MAX_WORDS) {
      if (!input.hasNext()) return false;
      rows.add((UnsafeRow) input.next());
      files.note(rows.count - 1);
    }
    return true;
  }

  private void fail(Exception cause) {
    error = cause;
    hasEnded = true;
  }
}
