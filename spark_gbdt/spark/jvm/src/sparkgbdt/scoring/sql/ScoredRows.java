package sparkgbdt.scoring.sql;

import java.util.Iterator;
import java.util.NoSuchElementException;
import java.util.function.Supplier;
import java.util.function.ToDoubleFunction;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.catalyst.expressions.JoinedRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeArrayData;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.BadInput;
import sparkgbdt.scoring.OutOfLine;
import sparkgbdt.scoring.input.RowReader;
import sparkgbdt.scoring.model.Batch;
import sparkgbdt.scoring.model.Model;
import sparkgbdt.scoring.slices.Kernels;

/**
 * A task's rows, each with its margins as one more column. It reads a batch ahead, which no later operator can tell:
 * an error is raised only when its row is due, and `input_file_name()` stays that of the row.
 */
final class ScoredRows implements Iterator<InternalRow> {
  private static final int MAX_BYTES = 4 << 20; // a batch ends once its rows take this much

  private final Iterator<InternalRow> input;
  private final Model model;
  private final Supplier<Kernels> kernels;
  private final RowReader reader;
  private final ToDoubleFunction<InternalRow> offset;
  private final InputFiles files = new InputFiles();
  private final Object[] appended = new Object[1];
  private final JoinedRow joined = new JoinedRow(null, new GenericInternalRow(appended));
  private Batch batch;
  private InternalRow[] rows;
  private double[][] margins;
  private int count, position;
  private Exception error; // of the row after the batch
  private boolean hasEnded;

  ScoredRows(Iterator<InternalRow> input, Model model, Supplier<Kernels> kernels, RowReader reader,
      ToDoubleFunction<InternalRow> offset) {
    this.input = input;
    this.model = model;
    this.kernels = kernels;
    this.reader = reader;
    this.offset = offset;
  }

  @Override
  public boolean hasNext() {
    if (position == count) OutOfLine.run(this::advance);
    return position < count;
  }

  @Override
  public InternalRow next() {
    if (!hasNext()) throw new NoSuchElementException();
    files.show(position);
    appended[0] = UnsafeArrayData.fromPrimitiveArray(margins[position]);
    return joined.withLeft(rows[position++]);
  }

  /** Scores the next batch, which is empty at the end. */
  private void advance() {
    position = count = 0;
    Kernels chosen = kernels.get();
    if (batch == null || batch.kernels != chosen) {
      batch = new Batch(model, chosen);
      rows = new InternalRow[chosen.rows()];
    }
    files.resume(rows.length);
    try {
      for (long bytes = 0; !hasEnded && count < rows.length && bytes < MAX_BYTES;) bytes += readRow();
    } catch (Exception caught) {
      error = caught;
      hasEnded = true;
    }
    files.pause();
    if (count > 0) margins = batch.score(count);
    else if (error instanceof BadInput) RowFunction.raise((BadInput) error);
    else if (error != null) Platform.throwException(error);
  }

  /** Adds the input's next row to the batch, if there is one, and returns its bytes. */
  private int readRow() {
    hasEnded = !input.hasNext();
    if (hasEnded) return 0;
    UnsafeRow row = (UnsafeRow) input.next();
    reader.read(row, batch.row);
    batch.add(count, offset.applyAsDouble(row));
    files.note(count);
    rows[count++] = row.copy();
    return row.getSizeInBytes();
  }
}
