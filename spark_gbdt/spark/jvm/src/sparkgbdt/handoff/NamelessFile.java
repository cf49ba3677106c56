package sparkgbdt.handoff;

import java.io.Closeable;
import java.io.File;
import java.io.FileInputStream;
import java.io.IOException;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.nio.file.StandardOpenOption;
import java.util.Comparator;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.spark.storage.BlockManager;

/** A file that is deleted while still empty, so that it vanishes however the JVM ends. Readers reach it in /proc. */
final class NamelessFile implements Closeable {
  private static final Path DESCRIPTORS = Paths.get("/proc/self/fd");

  final String path; // never for writing: once this file is closed, it may lead to any other
  final FileChannel writer;
  private final FileInputStream holder; // of that descriptor; unlike a channel, an interrupt does not close it

  private NamelessFile(String path, FileChannel writer, FileInputStream holder) {
    this.path = path;
    this.writer = writer;
    this.holder = holder;
  }

  /** Returns a new file in the scratch folders, or null if the system has no such files. */
  static NamelessFile create(BlockManager manager) throws IOException {
    if (!Files.isDirectory(DESCRIPTORS)) return null;
    File named = BlockStore.createPrivateFile(manager.diskBlockManager().createTempLocalBlock()._2());
    NamelessFile file;
    try {
      file = open(named);
    } finally {
      Files.delete(named.toPath());
    }
    try {
      new FileInputStream(file.path).close();
      return file;
    } catch (IOException refused) { // some sandboxes do not open a deleted file
      file.close();
      return null;
    }
  }

  private static NamelessFile open(File named) throws IOException {
    FileInputStream holder = new FileInputStream(named);
    try {
      String path = findDescriptor(named); // while the holder's is the only one
      return new NamelessFile(path, FileChannel.open(named.toPath(), StandardOpenOption.WRITE), holder);
    } catch (IOException | RuntimeException error) {
      holder.close();
      throw error;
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

  @Override
  public void close() throws IOException {
    try {
      writer.close();
    } finally {
      holder.close();
    }
  }
}
