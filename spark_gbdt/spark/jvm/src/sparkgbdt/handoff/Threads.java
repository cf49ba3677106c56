package sparkgbdt.handoff;

import org.slf4j.LoggerFactory;

/** Starts the hand-off's background threads. */
final class Threads {
  private Threads() {}

  interface Work {
    void run() throws Exception;
  }

  /** Runs `work` on a daemon thread. Its exception is logged, since an uncaught one would end the executor. */
  static void start(Work work) {
    Thread thread = new Thread(() -> {
      try {
        work.run();
      } catch (Exception | LinkageError error) {
        LoggerFactory.getLogger(Threads.class).warn("A thread of the hand-off failed.", error);
      }
    }, "spark-gbdt-hand-off");
    thread.setDaemon(true);
    thread.start();
  }
}
