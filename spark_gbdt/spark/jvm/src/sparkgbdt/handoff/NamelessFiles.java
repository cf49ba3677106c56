package sparkgbdt.handoff;

import java.io.IOException;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.spark.SparkEnv;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManager;
import org.apache.spark.storage.BroadcastBlockId;
import org.slf4j.LoggerFactory;

/**
 * The files of one hand-off in local mode, which stay open until it ends.
 *
 * <p>The tasks of each thread append to a file of their own, since writes to one file would wait for each other.
 */
final class NamelessFiles {
  private static final int POLL_MILLISECONDS = 50;
  private static final Map<String, NamelessFiles> BY_HAND_OFF = new HashMap<>(); // its lock guards all fields

  private final Map<Thread, NamelessFile> byThread = new HashMap<>();
  private final List<NamelessFile> all = new ArrayList<>();

  private NamelessFiles() {}

  /** Returns the file to which this thread's tasks append their blocks, or null if the system has no such files. */
  static NamelessFile findFor(Thread thread, long handOffId, BlockManager manager) throws IOException {
    String key = manager.blockManagerId() + " " + handOffId; // the JVM may run one application after another
    synchronized (BY_HAND_OFF) {
      NamelessFiles files = BY_HAND_OFF.get(key);
      if (files != null && files.byThread.containsKey(thread)) {
        NamelessFile known = files.byThread.get(thread);
        if (known == null || known.writer.isOpen()) return known; // killing a task may close the channel
      }
    }
    NamelessFile file = NamelessFile.create(manager); // without the lock, since all tasks get here at about one time
    synchronized (BY_HAND_OFF) {
      NamelessFiles files = BY_HAND_OFF.get(key);
      if (files == null) {
        NamelessFiles created = new NamelessFiles();
        Threads.start(() -> created.closeAtEnd(key, new BroadcastBlockId(handOffId, "piece0"), manager));
        BY_HAND_OFF.put(key, files = created);
      }
      files.byThread.put(thread, file);
      if (file != null) files.all.add(file);
    }
    return file;
  }

  /**
   * Closes the files once the hand-off's broadcast or the application is gone.
   *
   * <p>The driver cannot call this class to say so: a Connect server loads it once for its tasks and once for itself.
   */
  private void closeAtEnd(String key, BlockId broadcast, BlockManager manager) throws InterruptedException {
    while (isRunning(manager) && manager.getStatus(broadcast).isDefined()) Thread.sleep(POLL_MILLISECONDS);
    synchronized (BY_HAND_OFF) {
      BY_HAND_OFF.remove(key);
    }
    for (NamelessFile file : all) {
      try {
        file.close();
      } catch (IOException error) {
        LoggerFactory.getLogger(NamelessFiles.class).warn("A file of a fit's rows could not be closed.", error);
      }
    }
  }

  private static boolean isRunning(BlockManager manager) {
    SparkEnv environment = SparkEnv.get();
    return environment != null && environment.blockManager() == manager;
  }
}
