package sparkgbdt.handoff;

import java.io.DataInputStream;
import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.SecureRandom;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.stream.IntStream;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.RowFactory;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.util.TaskCompletionListener;

/**
 * The JVM's half of a worker's task. It lists the worker's blocks, and serves those that the worker cannot map.
 *
 * <p>Like Spark's own channel to Python, it listens on the loopback interface and asks for a secret. A request is the
 * secret and a block's number. The answer is 0 and the block, or 1 and the text of an error. `executor/blocks.py` is
 * the other end.
 */
final class BlockServer {
  static final StructType SCHEMA = new StructType()
      .add("number", "int")
      .add("executor", "string")
      .add("is_here", "boolean")
      .add("path", "string")
      .add("offset", "long")
      .add("size", "long")
      .add("first_row", "int")
      .add("rows", "int")
      .add("host", "string")
      .add("port", "int")
      .add("secret", "binary");

  private static final int REQUEST_MILLISECONDS = 60_000;
  private static final int COPY_BYTES = 64 << 10;

  private final List<Block> blocks = new ArrayList<>();
  private final BlockStore store = new BlockStore();
  private final byte[] secret = new byte[32];
  private final ServerSocket listener = new ServerSocket(0, 0, InetAddress.getLoopbackAddress());

  private BlockServer() throws IOException {
    new SecureRandom().nextBytes(secret);
  }

  /** Serves the blocks, one in each line, until the running task ends. Returns a row of `SCHEMA` for each. */
  static Iterator<Row> start(String lines) throws IOException {
    BlockServer server = new BlockServer();
    TaskContext.get().addTaskCompletionListener((TaskCompletionListener) task -> server.close());
    if (!lines.isEmpty()) {
      for (String line : lines.split("\n")) server.blocks.add(Block.parse(line));
    }
    Threads.start(server::accept);
    return IntStream.range(0, server.blocks.size()).mapToObj(server::describe).iterator();
  }

  private Row describe(int number) {
    Block block = blocks.get(number);
    String host = listener.getInetAddress().getHostAddress();
    int port = listener.getLocalPort();
    String path = store.findPath(block);
    return RowFactory.create(
        number, block.executor, store.isHere(block), path, block.offset, block.bytes, block.firstRow, block.rows,
        host, port, secret);
  }

  private void accept() throws IOException {
    try {
      while (true) {
        Socket connection = listener.accept();
        Threads.start(() -> answer(connection));
      }
    } catch (IOException error) {
      if (!listener.isClosed()) throw error;
    } finally {
      listener.close(); // or else a request would wait for ever
    }
  }

  private void answer(Socket connection) throws IOException {
    try (Socket client = connection) {
      client.setSoTimeout(REQUEST_MILLISECONDS);
      DataInputStream request = new DataInputStream(client.getInputStream());
      byte[] given = new byte[secret.length];
      request.readFully(given);
      if (MessageDigest.isEqual(given, secret)) send(blocks.get(request.readInt()), client.getOutputStream());
    }
  }

  private void send(Block block, OutputStream out) throws IOException {
    boolean[] hasBegun = {false};
    try {
      store.read(block, in -> {
        hasBegun[0] = true;
        out.write(0);
        copy(in, out, block.bytes);
      });
    } catch (Exception error) { // Scala throws checked exceptions without declaring them
      if (hasBegun[0]) throw error; // the worker sees a short answer
      Throwable cause = error;
      while (cause.getCause() != null) cause = cause.getCause();
      out.write(1);
      out.write(("executor " + block.executor + ": " + cause.getMessage()).getBytes(StandardCharsets.UTF_8));
    }
  }

  private static void copy(InputStream in, OutputStream out, long bytes) throws IOException {
    byte[] buffer = new byte[COPY_BYTES];
    for (long left = bytes; left > 0; ) {
      int count = in.read(buffer, 0, (int) Math.min(left, buffer.length));
      if (count < 0) throw new EOFException("A block lacks its last " + left + " bytes.");
      out.write(buffer, 0, count);
      left -= count;
    }
  }

  private void close() {
    try {
      listener.close();
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }
}
