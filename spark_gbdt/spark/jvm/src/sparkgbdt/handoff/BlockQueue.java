package sparkgbdt.handoff;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.spark.TaskContext;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.util.TaskFailureListener;

/** Stores one task's blocks, one at a time, and deletes them if the task fails. Only the task's thread calls it. */
final class BlockQueue {
  private final long handOffId;
  private final long taskId = TaskContext.get().taskAttemptId();
  private final Thread owner = Thread.currentThread();
  private final BlockStore store = new BlockStore();
  private final List<Block> written = new ArrayList<>();
  private CompletableFuture<Throwable> pending = CompletableFuture.completedFuture(null); // gives the failure, if any

  BlockQueue(long handOffId) {
    this.handOffId = handOffId;
    TaskContext.get().addTaskFailureListener((TaskFailureListener) (task, error) -> deleteAll());
  }

  /** Stores a block on another thread, once the one before it is stored. `parts` is in use until the next call. */
  void start(List<ByteBuffer> parts, int rows) {
    await();
    CompletableFuture<Throwable> outcome = new CompletableFuture<>();
    Threads.start(() -> {
      try {
        write(parts, rows);
        outcome.complete(null);
      } catch (Throwable error) {
        outcome.complete(error);
      }
    });
    pending = outcome; // not before the thread has started, which may fail
  }

  /** Stores the last block, unless it has no rows, and returns all of them. */
  List<Block> finish(List<ByteBuffer> parts, int rows) throws IOException {
    await();
    if (rows > 0) write(parts, rows);
    return written;
  }

  private void write(List<ByteBuffer> parts, int rows) throws IOException {
    written.add(store.write(handOffId, owner, "rows_" + taskId + "_" + written.size(), parts, rows));
  }

  /** An interrupt does not end this wait, since the thread's next task would write to the same file. */
  private void await() {
    Throwable failure = pending.join();
    if (failure != null) Platform.throwException(failure);
  }

  /** A killed task may write a block after the hand-off has ended. */
  private void deleteAll() {
    pending.join();
    written.forEach(store::delete);
  }
}
