package sparkgbdt.handoff;

import java.io.File;
import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.nio.ByteBuffer;
import java.nio.channels.Channels;
import java.nio.channels.WritableByteChannel;
import java.nio.file.Files;
import java.nio.file.attribute.PosixFilePermissions;
import java.util.List;
import java.util.Queue;
import java.util.UUID;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.spark.SparkEnv;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManager;
import org.apache.spark.storage.BlockManagerId;
import org.apache.spark.storage.BroadcastBlockId;
import org.apache.spark.storage.StorageLevel;
import org.apache.spark.storage.TempLocalBlockId;
import scala.reflect.ClassTag$;
import sparkgbdt.Scala;

/**
 * Stores blocks in the executor's scratch folders, and reads them from any executor.
 *
 * <p>Spark's block manager holds them, so Spark encrypts them, and serves them to other executors on its own port and
 * with its own authentication. They are named as parts of the hand-off's broadcast. Spark therefore deletes them all,
 * also those of failed and speculative tasks, when that is destroyed or collected as garbage.
 *
 * <p>In local mode no other executor needs them, and no cluster manager would clean up after a killed JVM. There they
 * go to {@link NamelessFiles}, unless they are encrypted.
 */
final class BlockStore {
  private static final int OUTGOING_BYTES = 1 << 20;
  // Parts are gathered in these, since system calls are slow in sandboxes. The JDK would copy them off the heap anyway.
  private static final Queue<ByteBuffer> IDLE_BUFFERS = new ConcurrentLinkedQueue<>();

  private final BlockManager manager = SparkEnv.get().blockManager();
  private final boolean isEncrypted = manager.serializerManager().encryptionEnabled();

  /** Receives the bytes of a block. */
  interface Reader {
    void read(InputStream block) throws IOException;
  }

  /** Stores a block of the task that runs on the thread `owner`. `field` is unique within the hand-off. */
  Block write(long handOffId, Thread owner, String field, List<ByteBuffer> parts, int rows) throws IOException {
    long bytes = parts.stream().mapToLong(ByteBuffer::remaining).sum();
    BlockManagerId here = manager.blockManagerId();
    String name;
    long offset = 0;
    try {
      NamelessFile file = here.isDriver() && !isEncrypted ? NamelessFiles.findFor(owner, handOffId, manager) : null;
      if (file != null) {
        name = file.path;
        offset = file.writer.size() + 63 & -64; // a task that failed may have left part of a block
        writeAll(parts, file.writer.position(offset));
      } else {
        BlockId id = new BroadcastBlockId(handOffId, field);
        writeToManager(id, parts, bytes);
        name = id.name();
      }
    } catch (IOException error) {
      throw new IOException(
          "The fit cannot write its rows to the scratch folders of executor " + here.executorId() + ": " + error
              + ". If they are full, point spark.local.dir at a larger disk, or use more executors.",
          error);
    }
    return new Block(here.executorId(), here.host(), here.port(), name, offset, bytes, 0, rows);
  }

  /** Writes the file and then gives it to the block manager, whose own files everybody may read. */
  private void writeToManager(BlockId id, List<ByteBuffer> parts, long bytes) throws IOException {
    File file = createFileBeside(manager.diskBlockManager().getFile(id));
    try {
      try (OutputStream out = manager.serializerManager().wrapForEncryption(new FileOutputStream(file))) {
        writeAll(parts, Channels.newChannel(out));
      }
      boolean tellsDriver = false;
      Object updater = Scala.call(
          manager.TempFileBasedBlockStoreUpdater(),
          "apply",
          id,
          StorageLevel.DISK_ONLY(),
          ClassTag$.MODULE$.apply(byte[].class),
          file,
          bytes,
          tellsDriver);
      if (!(Boolean) Scala.call(updater, "save")) throw new IOException("Spark did not take the block " + id);
    } finally {
      Files.deleteIfExists(file.toPath());
    }
  }

  /** Creates a temporary file in the folder of `target`. Moving it there from another disk would write it again. */
  private static File createFileBeside(File target) throws IOException {
    return createPrivateFile(new File(target.getParentFile(), new TempLocalBlockId(UUID.randomUUID()).name()));
  }

  static File createPrivateFile(File file) throws IOException {
    Files.createFile(file.toPath(), PosixFilePermissions.asFileAttribute(PosixFilePermissions.fromString("rw-------")));
    return file;
  }

  private static void writeAll(List<ByteBuffer> parts, WritableByteChannel channel) throws IOException {
    ByteBuffer outgoing = IDLE_BUFFERS.poll();
    if (outgoing == null) outgoing = ByteBuffer.allocateDirect(OUTGOING_BYTES);
    for (ByteBuffer part : parts) {
      for (int at = part.position(); at < part.limit(); ) {
        int count = Math.min(outgoing.remaining(), part.limit() - at);
        outgoing.put(part.array(), at, count);
        at += count;
        if (!outgoing.hasRemaining()) flush(outgoing, channel);
      }
    }
    flush(outgoing, channel);
    IDLE_BUFFERS.add(outgoing);
  }

  private static void flush(ByteBuffer outgoing, WritableByteChannel channel) throws IOException {
    outgoing.flip();
    while (outgoing.hasRemaining()) channel.write(outgoing);
    outgoing.clear();
  }

  /** Deletes a block of this executor. One in a nameless file stays until the hand-off ends. */
  void delete(Block block) {
    if (!block.isInNamelessFile()) manager.removeBlock(BlockId.apply(block.name), false);
  }

  /** Returns the file from which a process on this executor can map the block, or null if there is none. */
  String findPath(Block block) {
    if (block.isInNamelessFile()) return block.name;
    return isHere(block) && !isEncrypted ? manager.diskBlockManager().getFile(block.name).getAbsolutePath() : null;
  }

  /** Gives `reader` a stream that starts with the block's bytes, decrypted. */
  void read(Block block, Reader reader) throws IOException {
    if (block.isInNamelessFile()) {
      try (FileInputStream in = new FileInputStream(block.name)) {
        in.getChannel().position(block.offset);
        reader.read(in);
      }
      return;
    }
    ManagedBuffer buffer = isHere(block) ? manager.getLocalBlockData(BlockId.apply(block.name)) : fetch(block);
    try (InputStream in = buffer.createInputStream()) {
      reader.read(in);
    } finally {
      buffer.release();
    }
  }

  /** Returns whether an executor is still part of the application. */
  boolean isAlive(String executor) {
    return executor.equals(manager.blockManagerId().executorId())
        || manager.master().getExecutorEndpointRef(executor).isDefined();
  }

  private ManagedBuffer fetch(Block block) throws IOException {
    if (!isAlive(block.executor)) throw new IOException("it was lost"); // a fetch would first retry for 15 s
    return manager.blockTransferService().fetchBlockSync(block.host, block.port, block.executor, block.name, null);
  }

  boolean isHere(Block block) {
    return block.executor.equals(manager.blockManagerId().executorId());
  }
}
