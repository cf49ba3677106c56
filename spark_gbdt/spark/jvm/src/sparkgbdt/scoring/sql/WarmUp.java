package sparkgbdt.scoring.sql;

import java.util.ArrayDeque;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.apache.spark.rdd.InputFileBlockHolder;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeProjection;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.batch.RowLayout;
import sparkgbdt.scoring.model.Batch;
import sparkgbdt.scoring.model.Row;
import sparkgbdt.scoring.slices.KernelChoice;

/**
 * Scores made-up rows on one thread while an executor's first tasks open their input, so that the JIT compiles the
 * scoring code before they run it. Until then that code counts its branches, in counters that all threads share, and
 * many threads slow each other down. It takes the rare branches too, since the JIT discards its code on meeting one
 * that it has not seen.
 */
final class WarmUp {
  static final WarmUp OF_ROWS = new WarmUp(), OF_BATCHES = new WarmUp();
  private static final int ROWS = 20_000, TASK_ROWS = 200; // HotSpot compiles a method fully after some 5,000 calls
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

  /** Returns how many rows it has scored. */
  private static int run(Margins margins) {
    InputFileBlockHolder.unset(); // a new thread shares that variable with its task, and this one writes to it
    return margins.layout == null ? scoreRows(margins) : scoreBatches(margins);
  }

  private static int scoreBatches(Margins margins) {
    if (margins.decode().isSliced) KernelChoice.noteWork(0);
    UnsafeProjection toBinary = UnsafeProjection.create(margins.types);
    InternalRow[] made = margins.makeUpRows(TASK_ROWS), rows = new InternalRow[Batch.ROWS + TASK_ROWS];
    Arrays.setAll(rows, at -> at < made.length ? toBinary.apply(made[at]).copy() : rows[at - made.length]);
    Margins keeping = margins.forBatches(keepArguments(margins));
    long start = System.nanoTime();
    int count = 0;
    for (int task = 0; count < ROWS && System.nanoTime() - start < MAX_NANOS; task++) {
      Iterator<InternalRow> scored = keeping.score(iterate(rows, task));
      for (; scored.hasNext(); count++) scored.next();
    }
    return count;
  }

  /** Returns the layout of the arguments and the query's outputs, since made-up rows lack its other columns. */
  private static RowLayout keepArguments(Margins margins) {
    DataType[] types = Arrays.stream(margins.types.fields()).map(StructField::dataType).toArray(DataType[]::new);
    Stream<Output> used = Arrays.stream(margins.layout.outputs).filter(Objects::nonNull);
    Output[] outputs = Stream.concat(Arrays.stream(new Output[types.length]), used).toArray(Output[]::new);
    int[] sources = IntStream.range(0, outputs.length).map(at -> at < types.length ? at : -1).toArray();
    return new RowLayout(types, sources, outputs);
  }

  /** The iterators are of three classes, so that the JIT assumes none. One of them moves from file to file. */
  private static Iterator<InternalRow> iterate(InternalRow[] rows, int task) {
    List<InternalRow> list = Arrays.asList(rows);
    if (task % 3 > 0) return (task % 3 == 1 ? list : new ArrayDeque<>(list)).iterator();
    return list.stream().peek(row -> {
      if (row == rows[0]) InputFileBlockHolder.set("made-up", 0, 1);
    }).iterator();
  }

  private static int scoreRows(Margins margins) {
    InternalRow[] rows = margins.makeUpRows(TASK_ROWS);
    long start = System.nanoTime();
    int count = 0;
    for (; count < ROWS && System.nanoTime() - start < MAX_NANOS; count += rows.length) {
      Margins ofNewTask = margins.copy();
      Row direct = new Row(ofNewTask.decode()); // for a model of Vectors, whose made-up rows are all alike
      for (int at = 0; at < rows.length && System.nanoTime() - start < MAX_NANOS; at++) {
        ofNewTask.compute(rows[at]);
        if (at % 4 == 0) direct.sumTrees();
      }
      ofNewTask.compute(rows[rows.length - 1]); // a row that comes twice
    }
    return count;
  }
}
