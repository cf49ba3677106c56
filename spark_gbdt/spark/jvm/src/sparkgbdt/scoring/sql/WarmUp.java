package sparkgbdt.scoring.sql;

import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.model.Row;

/**
 * Scores made-up rows on one thread while an executor's first tasks open their input, so that the JIT compiles the
 * scoring code before they run it. Until then that code counts its branches, in counters that all threads share, and
 * many threads slow each other down.
 */
final class WarmUp {
  private static final int BATCHES = 100, BATCH_ROWS = 200; // HotSpot compiles a method fully after some 5,000 calls
  private static final long MAX_NANOS = TimeUnit.MILLISECONDS.toNanos(300);

  private static Thread thread;

  private WarmUp() {}

  /** Starts the warm-up, unless this JVM has had one. Its errors are dropped: a task meets any that concern it. */
  static synchronized void start(Margins margins) {
    if (thread != null) return;
    thread = new Thread(new FutureTask<>(() -> run(margins)), "spark-gbdt warm-up");
    thread.setDaemon(true);
    thread.start();
  }

  /** Waits until any warm-up has ended. */
  static void await() {
    Thread started;
    synchronized (WarmUp.class) {
      started = thread;
    }
    try {
      if (started != null && started != Thread.currentThread()) started.join();
    } catch (InterruptedException error) { // the task was killed
      Platform.throwException(error);
    }
  }

  /**
   * Returns how many rows it has scored. It takes the rare branches too, since the JIT discards its code on meeting one
   * that it has not seen.
   */
  private static int run(Margins margins) {
    Row direct = new Row(margins.decode()); // for a model of Vectors, whose made-up rows are all alike
    InternalRow[] rows = margins.makeUpRows(direct.model, BATCH_ROWS);
    long start = System.nanoTime();
    for (int batch = 0; batch < BATCHES; batch++) {
      Margins ofNewTask = margins.copy();
      for (int at = 0; at < rows.length; at++) {
        ofNewTask.compute(rows[at]);
        if (at % 4 == 0) direct.sumTrees();
        if (System.nanoTime() - start > MAX_NANOS) return batch * BATCH_ROWS + at + 1;
      }
      ofNewTask.compute(rows[rows.length - 1]); // a row that comes twice
    }
    return BATCHES * BATCH_ROWS;
  }
}
