package sparkgbdt.scoring.sql;

import java.util.Arrays;
import java.util.Iterator;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import org.apache.spark.rdd.InputFileBlockHolder;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.model.Row;
import sparkgbdt.scoring.slices.KernelChoice;

/**
 * Scores made-up rows on one thread while an executor's first tasks open their input, so that the JIT compiles the
 * scoring code before they run it. Until then that code counts its branches, in counters that all threads share, and
 * many threads slow each other down.
 */
final class WarmUp {
  static final WarmUp OF_ROWS = new WarmUp(), OF_BATCHES = new WarmUp();
  private static final int TASKS = 100, TASK_ROWS = 200; // HotSpot compiles a method fully after some 5,000 calls
  private static final long MAX_NANOS = TimeUnit.MILLISECONDS.toNanos(300);

  private Thread thread;

  private WarmUp() {}

  /** Starts the warm-up, unless this JVM has had it. Its errors are dropped: a task meets any that concern it. */
  synchronized void start(Margins margins) {
    if (thread != null) return;
    thread = new Thread(new FutureTask<>(() -> run(margins)), "spark-gbdt warm-up");
    thread.setDaemon(true);
    thread.start();
  }

  /** Waits until any warm-up has ended. */
  void await() {
    Thread started;
    synchronized (this) {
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
    InputFileBlockHolder.unset(); // a new thread shares that variable with its task, and `InputFiles` writes to it
    if (margins.isBatched && margins.decode().isSliced) KernelChoice.noteWork(0);
    InternalRow[] rows = margins.makeUpRows(TASK_ROWS);
    long start = System.nanoTime();
    int tasks = 0;
    while (tasks < TASKS && System.nanoTime() - start < MAX_NANOS) {
      if (margins.isBatched) scoreBatches(margins, rows);
      else scoreRows(margins.copy(), rows, start);
      tasks++;
    }
    return tasks * TASK_ROWS;
  }

  private static void scoreBatches(Margins margins, InternalRow[] rows) {
    Iterator<InternalRow> scored = margins.append(Arrays.asList(rows).iterator());
    while (scored.hasNext()) scored.next();
  }

  private static void scoreRows(Margins ofNewTask, InternalRow[] rows, long start) {
    Row direct = new Row(ofNewTask.decode()); // for a model of Vectors, whose made-up rows are all alike
    for (int at = 0; at < rows.length && System.nanoTime() - start < MAX_NANOS; at++) {
      ofNewTask.compute(rows[at]);
      if (at % 4 == 0) direct.sumTrees();
    }
    ofNewTask.compute(rows[rows.length - 1]); // a row that comes twice
  }
}
