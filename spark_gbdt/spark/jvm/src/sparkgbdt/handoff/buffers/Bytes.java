package sparkgbdt.handoff.buffers;

import java.nio.ByteBuffer;
import java.util.Arrays;
import org.apache.spark.unsafe.Platform;

/** One Arrow buffer in one piece, which grows as values are appended and keeps its memory for the next block. */
public final class Bytes {
  public byte[] data = new byte[64];
  public int size;

  /** Appends `count` bytes and returns their address for `Platform`. Read `data` afterwards, since it may move. */
  private long extend(long count) {
    int start = size;
    size = Math.toIntExact(start + count);
    if (size > data.length) {
      data = Arrays.copyOf(data, Math.max(size, 2 * data.length));
    }
    return Platform.BYTE_ARRAY_OFFSET + (long) start;
  }

  public void add(Object base, long address, long count) {
    long to = extend(count);
    Platform.copyMemory(base, address, data, to, count);
  }

  public void addInt(int value) {
    long to = extend(4);
    Platform.putInt(data, to, value);
  }

  public int getInt(int index) {
    return Platform.getInt(data, Platform.BYTE_ARRAY_OFFSET + 4L * index);
  }

  public ByteBuffer view() {
    return ByteBuffer.wrap(data, 0, size);
  }
}
