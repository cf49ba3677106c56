package sparkgbdt.scoring.batch;

import java.util.Arrays;
import java.util.function.Supplier;
import org.apache.spark.sql.catalyst.InternalRow;
import sparkgbdt.scoring.input.BatchReader;
import sparkgbdt.scoring.input.BinaryRows;
import sparkgbdt.scoring.input.ColumnReader;
import sparkgbdt.scoring.input.OffsetReader;
import sparkgbdt.scoring.input.RowReader;
import sparkgbdt.scoring.model.Batch;
import sparkgbdt.scoring.model.Model;
import sparkgbdt.scoring.model.Row;
import sparkgbdt.scoring.slices.KernelChoice;
import sparkgbdt.scoring.slices.Kernels;

/** Computes the margins of one task's batches: together if the trees gain from that, and otherwise row by row. */
public final class BatchScorer {
  /** By row. */
  final double[][] margins = new double[Batch.ROWS][];
  private final Model model;
  private final ColumnReader[] readers;
  private final OffsetReader offset; // or null
  private final Supplier<Kernels> kernels;
  private final double[] offsets = new double[Batch.ROWS];
  private final Batch batch; // null unless the trees are sliced, like the next
  private final BatchReader batchReader;
  private Row row; // made on first use, like the next
  private RowReader rowReader;

  public BatchScorer(Model model, ColumnReader[] readers, OffsetReader offset, Supplier<Kernels> kernels) {
    this.model = model;
    this.readers = readers;
    this.offset = offset;
    this.kernels = kernels;
    batch = model.isSliced ? new Batch(model) : null;
    batchReader = model.isSliced ? new BatchReader(readers, batch) : null;
    Arrays.fill(offsets, Double.NaN);
  }

  /** Fills `margins`. If a row cannot be scored, it ends `rows` before the first such row, and returns its error. */
  RuntimeException score(BinaryRows rows) {
    if (batch == null) return scoreEach(rows);
    try {
      batchReader.read(rows);
      if (offset != null) readOffsets(rows);
    } catch (RuntimeException ofAnyRow) {
      return scoreEach(rows);
    }
    Kernels chosen = kernels.get();
    KernelChoice.run(() -> batch.score(rows.count, chosen, offsets, margins));
    return null;
  }

  private void readOffsets(BinaryRows rows) {
    for (int at = 0; at < rows.count; at++) offsets[at] = offset.read(rows.get(at), readers.length);
  }

  private RuntimeException scoreEach(BinaryRows rows) {
    if (row == null) {
      row = new Row(model);
      rowReader = new RowReader(readers, model);
    }
    for (int at = 0; at < rows.count; at++) {
      try {
        margins[at] = scoreOne(rows.get(at));
      } catch (RuntimeException error) {
        rows.count = at;
        return error;
      }
    }
    return null;
  }

  private double[] scoreOne(InternalRow arguments) {
    rowReader.read(arguments, row);
    return row.margins(offset == null ? Double.NaN : offset.read(arguments, readers.length));
  }
}
