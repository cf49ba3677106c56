package sparkgbdt.handoff.plan;

import java.util.Iterator;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;
import org.apache.spark.TaskContext;

/**
 * A task's rows, of which an executor's first task computes some alone, so that the JIT compiles the query only once.
 *
 * <p>The JIT compiles Spark's generated loop after a few thousand rows of all tasks together, and leaves out each
 * branch that none has taken. So the first end of a batch discards that code, and the first end of a task discards the
 * next. Each time, all tasks run several times slower for about a second. The leading task takes both branches early:
 * it gets past its first batch, and runs the same loop on an input that is empty.
 */
final class HeadStart<T> implements Iterator<T> {
  private static final int ROWS = 4608; // more than a batch of Spark's readers, and fewer than the JIT waits for
  private static final int ROWS_BETWEEN_ENDS = 1536; // it is not known from which row on the JVM counts branches
  private static final int WAIT_MILLISECONDS = 100;

  private static int latestStage = -1; // the class's lock guards this and the latch
  private static CountDownLatch latestLead;

  private final Iterator<T> rows;
  private final Supplier<Iterator<T>> noRows;
  private final CountDownLatch lead;
  private int left = ROWS;

  private HeadStart(Iterator<T> rows, Supplier<Iterator<T>> noRows, CountDownLatch lead) {
    this.rows = rows;
    this.noRows = noRows;
    this.lead = lead;
  }

  /** Returns the same rows, after a short wait if another task leads. `noRows` runs the query on an empty input. */
  static <T> Iterator<T> of(Iterator<T> rows, Supplier<Iterator<T>> noRows) throws InterruptedException {
    if (!rows.hasNext()) return rows; // this opens the first file, which all tasks do at once
    CountDownLatch lead;
    synchronized (HeadStart.class) {
      int stage = TaskContext.get().stageId();
      if (stage != latestStage) {
        latestStage = stage;
        latestLead = new CountDownLatch(1);
        return new HeadStart<>(rows, noRows, latestLead);
      }
      lead = latestLead;
    }
    lead.await(WAIT_MILLISECONDS, TimeUnit.MILLISECONDS);
    lead.countDown(); // the leader may be slow or have failed, and later tasks are not to wait for it
    return rows;
  }

  @Override
  public boolean hasNext() {
    boolean hasRow = rows.hasNext();
    if (!hasRow) lead.countDown();
    return hasRow;
  }

  @Override
  public T next() {
    if (left > 0 && --left % ROWS_BETWEEN_ENDS == 0) {
      noRows.get().hasNext();
      if (left == 0) lead.countDown();
    }
    return rows.next();
  }
}
