package sparkgbdt.scoring.slices;

import com.sun.management.ThreadMXBean;
import java.lang.management.ManagementFactory;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import sparkgbdt.scoring.OutOfLine;

/**
 * Chooses between the kernels, which give the same results. The vector kernels are over twice as fast once the JIT has
 * compiled them, and until then some forty times slower. So tasks use the scalar ones while a thread exercises the
 * others, and change over when those have stopped putting vectors on the heap.
 */
public final class KernelChoice {
  public static final Kernels SCALAR = new ScalarKernels();
  private static final int EAGER_TRIALS = 2500; // twice what the JIT needs to see. Later ones only wait for it
  private static final long MAX_NANOS = TimeUnit.SECONDS.toNanos(30);
  private static final int MAX_BYTES = 256; // which asking for the allocated bytes may take itself
  /** What the trial and its compiling cost. Fewer than four cores have none to spare, and first see if it will pay. */
  private static final long PATIENCE = Runtime.getRuntime().availableProcessors() < 4 ? TimeUnit.SECONDS.toNanos(3) : 0;

  private static final AtomicLong WORK_NANOS = new AtomicLong();
  private static volatile Kernels fastest = SCALAR;
  private static volatile boolean hasStarted;

  private KernelChoice() {}

  public static Kernels fastest() {
    return fastest;
  }

  /** Throws a LinkageError if this JVM was started without the Vector API, as that of Spark 3.5 is. */
  public static Kernels vector() {
    try {
      String name = KernelChoice.class.getPackage().getName() + ".VectorKernels";
      return (Kernels) Class.forName(name).getDeclaredConstructor().newInstance();
    } catch (ReflectiveOperationException error) {
      throw new LinkageError("The vector kernels are missing.", error);
    }
  }

  /** Runs the trees on a batch. It is timed only until the trial has begun. */
  public static void run(Runnable batch) {
    boolean isTimed = !hasStarted;
    long start = isTimed ? System.nanoTime() : 0;
    OutOfLine.run(batch);
    if (isTimed) noteWork(System.nanoTime() - start);
  }

  /** Adds to the time that batches have taken, and starts the trial once that is enough. */
  public static void noteWork(long nanos) {
    if (!hasStarted && WORK_NANOS.addAndGet(nanos) >= PATIENCE) startTrial();
  }

  /** Starts the trial, unless this JVM has had it. After any error the scalar kernels stay. */
  private static synchronized void startTrial() {
    if (hasStarted) return;
    hasStarted = true;
    Thread thread = new Thread(new FutureTask<>(() -> fastest = awaitCompiled(vector())), "spark-gbdt vector trial");
    thread.setDaemon(true);
    thread.start();
  }

  /** Returns the kernels once they run without allocating, or the scalar ones if they never do. */
  private static Kernels awaitCompiled(Kernels kernels) throws InterruptedException {
    ThreadMXBean threads = (ThreadMXBean) ManagementFactory.getThreadMXBean();
    Trial trial = new Trial(kernels);
    long id = Thread.currentThread().getId(), start = System.nanoTime();
    for (int count = 0; System.nanoTime() - start < MAX_NANOS; count++) {
      long before = threads.getThreadAllocatedBytes(id);
      trial.run();
      if (threads.getThreadAllocatedBytes(id) - before <= MAX_BYTES) return kernels;
      if (count >= EAGER_TRIALS) Thread.sleep(5);
    }
    return SCALAR;
  }

  /** Calls each kernel on empty masks, with no work and with some, so that the JIT sees every branch. */
  private static final class Trial {
    private static final int BLOCKS = 16, UNIONS = 4 * 5 * 9; // holds a whole number of unions of each kind

    private final Kernels kernels;
    private final int[] none = {}, some = new int[UNIONS], tests = new int[BLOCKS + BLOCKS * Kernels.BLOCK];
    private final long[] masks, reached, turns;

    Trial(Kernels kernels) {
      this.kernels = kernels;
      masks = new long[(1 + BLOCKS) * kernels.words];
      reached = new long[2 * BLOCKS * kernels.words];
      turns = new long[Kernels.MAX_DEPTH * kernels.words];
    }

    void run() {
      call(none, 1);
      call(some, BLOCKS);
    }

    private void call(int[] unions, int blocks) {
      kernels.accumulate(masks, 1, blocks);
      kernels.uniteTwo(unions, masks);
      kernels.uniteFour(unions, masks);
      kernels.uniteEight(unions, masks);
      kernels.descendToBlocks(tests, blocks, masks, reached, turns);
      kernels.descendBlocks(tests, blocks, masks, reached, turns);
      kernels.transpose(turns);
    }
  }
}
