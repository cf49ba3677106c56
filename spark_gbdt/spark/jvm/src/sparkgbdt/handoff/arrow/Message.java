package sparkgbdt.handoff.arrow;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;

/**
 * One record batch or dictionary batch of Arrow's streaming format.
 *
 * <p>Its header is a FlatBuffer of a fixed shape, which is written here because Arrow's classes differ between Spark's
 * releases and take only their own buffers. The tables are those of Arrow's Message.fbs.
 */
final class Message {
  static final int NO_DICTIONARY = -1;

  private static final int ALIGNMENT = 64;
  private static final byte[] ZEROS = new byte[ALIGNMENT];
  private static final short VERSION_5 = 4;
  private static final byte DICTIONARY_BATCH = 2;
  private static final byte RECORD_BATCH = 3;
  // Where the tables and the vector of nodes start in the FlatBuffer. The vector of buffers follows the nodes.
  private static final int MESSAGE_AT = 16;
  private static final int DICTIONARY_AT = 48;
  private static final int BATCH_AT = 80;
  private static final int NODES_AT = 100;

  private final List<long[]> nodes = new ArrayList<>();
  private final List<long[]> buffers = new ArrayList<>();
  private final List<ByteBuffer> body = new ArrayList<>();
  private long bodyBytes;

  void addNode(int length, int nulls) {
    nodes.add(new long[] {length, nulls});
  }

  void addBuffer(ByteBuffer buffer) {
    addBuffer(Collections.singletonList(buffer));
  }

  /** Adds one buffer that consists of these parts. */
  void addBuffer(List<ByteBuffer> parts) {
    long size = 0;
    for (ByteBuffer part : parts) size += part.remaining();
    int padding = (int) (-size & ALIGNMENT - 1);
    buffers.add(new long[] {bodyBytes, size});
    body.addAll(parts);
    body.add(ByteBuffer.wrap(ZEROS, 0, padding));
    bodyBytes += size + padding;
  }

  /** Appends the message to `stream`, which has `position` bytes so far, and returns the new position. */
  long appendTo(List<ByteBuffer> stream, long position, int rows, int dictionaryId) {
    int buffersAt = NODES_AT + 8 + 16 * nodes.size();
    int size = 8 + buffersAt + 4 + 16 * buffers.size();
    size += (int) (-(position + size) & ALIGNMENT - 1);
    ByteBuffer framed = ByteBuffer.allocate(size).order(ByteOrder.LITTLE_ENDIAN).putInt(-1).putInt(size - 8);
    ByteBuffer header = framed.slice().order(ByteOrder.LITTLE_ENDIAN);
    boolean isDictionary = dictionaryId != NO_DICTIONARY;

    putReference(header, 0, MESSAGE_AT);
    putTable(header, 4, MESSAGE_AT, 20, 16, 18, 4, 8); // version, header_type, header, bodyLength
    header.putShort(MESSAGE_AT + 16, VERSION_5).put(MESSAGE_AT + 18, isDictionary ? DICTIONARY_BATCH : RECORD_BATCH);
    putReference(header, MESSAGE_AT + 4, isDictionary ? DICTIONARY_AT : BATCH_AT);
    header.putLong(MESSAGE_AT + 8, bodyBytes);

    putTable(header, 36, DICTIONARY_AT, 16, 8, 4); // id, data
    header.putLong(DICTIONARY_AT + 8, dictionaryId);
    putReference(header, DICTIONARY_AT + 4, BATCH_AT);

    putTable(header, 64, BATCH_AT, 20, 8, 4, 16); // length, nodes, buffers
    header.putLong(BATCH_AT + 8, rows);
    putPairs(header, BATCH_AT + 4, NODES_AT, nodes);
    putPairs(header, BATCH_AT + 16, buffersAt, buffers);

    stream.add(ByteBuffer.wrap(framed.array()));
    stream.addAll(body);
    return position + size + bodyBytes;
  }

  /** Starts a table of `size` bytes at `at`, and lists at `vtableAt` where in it each field lies. */
  private static void putTable(ByteBuffer header, int vtableAt, int at, int size, int... fields) {
    header.putShort(vtableAt, (short) (4 + 2 * fields.length)).putShort(vtableAt + 2, (short) size);
    for (int index = 0; index < fields.length; index++) {
      header.putShort(vtableAt + 4 + 2 * index, (short) fields[index]);
    }
    header.putInt(at, at - vtableAt);
  }

  private static void putPairs(ByteBuffer header, int fieldAt, int at, List<long[]> pairs) {
    putReference(header, fieldAt, at);
    header.putInt(at, pairs.size());
    for (int index = 0; index < pairs.size(); index++) {
      header.putLong(at + 4 + 16 * index, pairs.get(index)[0]).putLong(at + 12 + 16 * index, pairs.get(index)[1]);
    }
  }

  private static void putReference(ByteBuffer header, int from, int to) {
    header.putInt(from, to - from);
  }
}
