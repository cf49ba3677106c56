package sparkgbdt.scoring;

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import org.apache.spark.unsafe.Platform;

/**
 * Runs the work of a batch through a call that the JIT cannot inline. It would otherwise compile all that work into
 * each caller that runs for every row, and again for each new query, which takes it up to a second each time.
 */
public final class OutOfLine {
  private static MethodHandle run; // not final, since the JIT sees through a constant

  static {
    try {
      run = MethodHandles.publicLookup().findVirtual(Runnable.class, "run", MethodType.methodType(void.class));
    } catch (ReflectiveOperationException error) {
      throw new AssertionError(error);
    }
  }

  private OutOfLine() {}

  public static void run(Runnable work) {
    try {
      run.invokeExact(work);
    } catch (Throwable error) {
      Platform.throwException(error);
    }
  }
}
