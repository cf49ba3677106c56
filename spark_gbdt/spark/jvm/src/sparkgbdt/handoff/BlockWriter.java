package sparkgbdt.handoff;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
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
import org.apache.spark.unsafe.Platform;
import org.apache.spark.util.TaskFailureListener;
import sparkgbdt.handoff.arrow.Batch;

/** Writes one task's rows as blocks on its executor, and returns where they are. */
final class BlockWriter {
  // Spark reuses its row, so rows are copied to a tile that fits the CPU's cache, and read from there by column.
  private static final int TILE_ROWS = 256;
  private static final int TILE_BYTES = 512 << 10;
  private static final int VECTOR_ROWS = 1024;
  private static final long MIN_BLOCK_BYTES = 1 << 20;
  private static final long MAX_BLOCK_BYTES = 32 << 20;
  private static final int BLOCKS_IN_HEAP = 16; // for each core; a growing block briefly takes three times its size

  private final StructType schema;
  private final Broadcast<byte[]> arrowSchema;
  private final Batch batch;
  private final long blockBytes = chooseBlockBytes();
  private final BlockStore store = new BlockStore();
  private final List<Block> written = new ArrayList<>();

  BlockWriter(StructType schema, BitSet dictionaries, Broadcast<byte[]> arrowSchema) {
    this.schema = schema;
    this.arrowSchema = arrowSchema;
    batch = new Batch(schema, dictionaries);
    deleteOnFailure(store, written);
  }

  /** A killed task may write a block after the hand-off has ended. This is static so as not to hold the batch. */
  private static void deleteOnFailure(BlockStore store, List<Block> written) {
    TaskContext.get().addTaskFailureListener((TaskFailureListener) (task, error) -> written.forEach(store::delete));
  }

  Iterator<String> writeRows(Iterator<InternalRow> rows) throws IOException {
    UnsafeRow[] tile = new UnsafeRow[TILE_ROWS];
    Arrays.setAll(tile, index -> new UnsafeRow(schema.fields().length));
    byte[] memory = new byte[TILE_BYTES];
    UnsafeProjection toUnsafe = null;
    int count = 0;
    int used = 0;
    while (rows.hasNext()) {
      InternalRow next = rows.next();
      if (toUnsafe == null && !(next instanceof UnsafeRow)) toUnsafe = UnsafeProjection.create(schema);
      UnsafeRow row = next instanceof UnsafeRow ? (UnsafeRow) next : toUnsafe.apply(next);
      int size = row.getSizeInBytes();
      if (count == TILE_ROWS || size > memory.length - used) {
        batch.addRows(tile, count);
        writeIfFull();
        count = used = 0;
        if (size > memory.length) memory = new byte[size];
      }
      row.writeToMemory(memory, Platform.BYTE_ARRAY_OFFSET + used);
      tile[count++].pointTo(memory, Platform.BYTE_ARRAY_OFFSET + used, size);
      used += size;
    }
    batch.addRows(tile, count);
    return finish();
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

  private void writeIfFull() throws IOException {
    if (batch.countBytes() >= blockBytes) write();
  }

  private Iterator<String> finish() throws IOException {
    if (batch.countRows() > 0) write();
    return written.stream().map(Block::toString).iterator();
  }

  private void write() throws IOException {
    written.add(store.write(arrowSchema.id(), written.size(), batch.toStream(arrowSchema.value()), batch.countRows()));
    batch.clear();
    TaskContext.get().killTaskIfInterrupted();
  }

  /** Large blocks cost the worker fewer calls, but all of an executor's tasks must fit theirs in the heap. */
  private static long chooseBlockBytes() {
    int cores = SparkEnv.get().conf().getInt("spark.executor.cores", Runtime.getRuntime().availableProcessors());
    long share = Runtime.getRuntime().maxMemory() / cores / BLOCKS_IN_HEAP;
    return Math.max(MIN_BLOCK_BYTES, Math.min(MAX_BLOCK_BYTES, share));
  }
}
