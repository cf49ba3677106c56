package sparkgbdt.handoff;

import java.io.File;
import java.io.FileInputStream;
import java.io.IOException;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.spark.SparkEnv;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManager;
import org.apache.spark.storage.BroadcastBlockId;
import org.slf4j.LoggerFactory;

/**
 * The files of one hand-off in local mode. They are deleted while still empty, so they vanish however the JVM ends.
 *
 * <p>The JVM keeps them open, and they are reached through /proc. Each thread appends to a file of its own, since
 * writes to one file would wait for each other.
 */
final class NamelessFiles {
  private static final Path DESCRIPTORS = Paths.get("/proc/self/fd");
  private static final int POLL_MILLISECONDS = 50;
  private static final Map<String, NamelessFiles> BY_HAND_OFF = new HashMap<>(); // its lock guards all fields

  private final Map<Thread, String> paths = new HashMap<>();
  private final List<FileInputStream> handles = new ArrayList<>();

  private NamelessFiles() {}

  /** Returns the path of the file to which this thread appends its blocks, or null if the system has no such files. */
  static String findForThisThread(long handOffId, BlockManager manager) throws IOException {
    if (!Files.isDirectory(DESCRIPTORS)) return null;
    String key = manager.blockManagerId() + " " + handOffId; // the JVM may run one application after another
    Thread thread = Thread.currentThread();
    synchronized (BY_HAND_OFF) {
      NamelessFiles files = BY_HAND_OFF.get(key);
      if (files != null && files.paths.containsKey(thread)) return files.paths.get(thread);
    }
    // All tasks get here at about the same time, so they make their system calls without the lock.
    File file = BlockStore.createPrivateFile(manager);
    NamelessFiles files;
    String path;
    try {
      files = keepOpen(new FileInputStream(file), key, handOffId, manager);
      path = findDescriptor(file);
    } finally {
      Files.delete(file.toPath());
    }
    path = checkReopening(path);
    synchronized (BY_HAND_OFF) {
      files.paths.put(thread, path);
    }
    return path;
  }

  /** Adds a file to those of a hand-off, and returns them. */
  private static NamelessFiles keepOpen(FileInputStream handle, String key, long handOffId, BlockManager manager) {
    synchronized (BY_HAND_OFF) {
      NamelessFiles files = BY_HAND_OFF.get(key);
      if (files == null) {
        NamelessFiles created = new NamelessFiles();
        Threads.start(() -> created.closeAtEnd(key, new BroadcastBlockId(handOffId, "piece0"), manager));
        BY_HAND_OFF.put(key, files = created);
      }
      files.handles.add(handle);
      return files;
    }
  }

  /** Returns the path of an open file's descriptor. The highest come first, since the low ones are hundreds of jars. */
  private static String findDescriptor(File file) throws IOException {
    Comparator<Path> byNumber = Comparator.comparingInt(path -> Integer.parseInt(path.getFileName().toString()));
    try (Stream<Path> descriptors = Files.list(DESCRIPTORS.toRealPath())) {
      for (Path descriptor : descriptors.sorted(byNumber.reversed()).collect(Collectors.toList())) {
        try {
          if (Files.readSymbolicLink(descriptor).endsWith(file.getName())) return descriptor.toString();
        } catch (NoSuchFileException closed) {
          // Another thread has closed that descriptor since it was listed.
        }
      }
    }
    throw new IOException(DESCRIPTORS + " does not list " + file);
  }

  /** Returns the path if the file can be opened by it. Some sandboxes refuse that once a file is deleted. */
  private static String checkReopening(String path) {
    try {
      FileChannel.open(Paths.get(path), StandardOpenOption.READ, StandardOpenOption.WRITE).close();
      return path;
    } catch (IOException refused) {
      return null;
    }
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
    for (FileInputStream handle : handles) {
      try {
        handle.close();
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
