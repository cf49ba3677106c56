package sparkgbdt.handoff;

import java.io.IOException;
import java.util.Iterator;
import java.util.List;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeProjection;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.vectorized.ColumnarBatch;
import sparkgbdt.handoff.arrow.Batch;
import sparkgbdt.handoff.arrow.Tile;

/** Writes one task's rows as blocks on its executor, and returns where they are. */
final class BlockWriter {
  private static final int VECTOR_ROWS = 1024;
  private static final long MIN_BLOCK_BYTES = 1 << 20;
  private static final long MAX_BLOCK_BYTES = 32 << 20;
  private static final int BLOCKS_IN_HEAP = 32; // for each core; a task holds two, and growing strings briefly triple

  private final StructType schema;
  private final String forms;
  private final Broadcast<byte[]> arrowSchema;
  private final int blockBytes = chooseBlockBytes();
  private final BlockQueue queue;
  private Batch batch;
  private Batch previous; // which another thread stores while `batch` fills; null until the first block is full
  private UnsafeProjection projection; // made for the first row of another kind

  BlockWriter(StructType schema, String forms, Broadcast<byte[]> arrowSchema) {
    this.schema = schema;
    this.forms = forms;
    this.arrowSchema = arrowSchema;
    queue = new BlockQueue(arrowSchema.id());
    batch = new Batch(schema, forms, blockBytes);
  }

  Iterator<String> writeRows(Iterator<InternalRow> rows) throws IOException {
    Tile tile = new Tile(schema.fields().length);
    while (rows.hasNext()) {
      fill(tile, rows);
      batch.takeRows(tile);
      writeIfFull();
    }
    return finish();
  }

  /** This is a method of its own so that the JVM compiles it early, without the rarer steps around it. */
  private void fill(Tile tile, Iterator<InternalRow> rows) {
    do {
      InternalRow row = rows.next();
      tile.add(row instanceof UnsafeRow ? (UnsafeRow) row : toUnsafe(row));
    } while (!tile.isFull() && rows.hasNext());
  }

  private UnsafeRow toUnsafe(InternalRow row) {
    if (projection == null) projection = UnsafeProjection.create(schema);
    return projection.apply(row);
  }

  /** Writes the vectors whose numbers are `ordinals`. */
  Iterator<String> writeVectors(Iterator<ColumnarBatch> batches, int[] ordinals) throws IOException {
    while (batches.hasNext()) {
      ColumnarBatch vectors = batches.next();
      for (int first = 0; first < vectors.numRows(); first += VECTOR_ROWS) {
        batch.addVectors(vectors, ordinals, first, Math.min(VECTOR_ROWS, vectors.numRows() - first));
        writeIfFull();
      }
    }
    return finish();
  }

  private void writeIfFull() {
    if (batch.countBytes() >= blockBytes) write();
  }

  private void write() {
    Batch full = batch;
    queue.start(full.toStream(arrowSchema.value()), full.countRows());
    batch = previous == null ? new Batch(schema, forms, blockBytes) : previous;
    batch.clear();
    previous = full;
    TaskContext.get().killTaskIfInterrupted();
  }

  private Iterator<String> finish() throws IOException {
    List<Block> written = queue.finish(batch.toStream(arrowSchema.value()), batch.countRows());
    TaskContext.get().killTaskIfInterrupted();
    batch.release();
    if (previous != null) previous.release();
    return written.stream().map(Block::toString).iterator();
  }

  /** Large blocks cost the worker fewer calls, but all of an executor's tasks must fit theirs in the heap. */
  private static int chooseBlockBytes() {
    int cores = SparkEnv.get().conf().getInt("spark.executor.cores", Runtime.getRuntime().availableProcessors());
    long share = Runtime.getRuntime().maxMemory() / cores / BLOCKS_IN_HEAP;
    return (int) Math.max(MIN_BLOCK_BYTES, Math.min(MAX_BLOCK_BYTES, share));
  }
}
