package sparkgbdt.handoff.buffers;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.unsafe.Platform;

/**
 * One Arrow buffer of values whose width is a power of two. It is a chain of pages, so that growing copies nothing.
 *
 * <p>The first page is the buffer's own, and starts small, since a table may have thousands of columns.
 */
public final class Pages {
  private final Slab slab;
  private final List<ByteBuffer> full = new ArrayList<>();
  private byte[] first = new byte[64];
  public byte[] data = first; // the array that holds the last page
  private int start;
  private int next;
  private int end = first.length;

  public Pages(Slab slab) {
    this.slab = slab;
  }

  /** Appends one value and returns its address for `Platform`. Read `data` afterwards, since it may change. */
  public long extend(int width) {
    if (next == end) grow();
    next += width;
    return Platform.BYTE_ARRAY_OFFSET + (long) next - width;
  }

  public void add(Object base, long address, long bytes) {
    for (long done = 0; done < bytes; ) {
      if (next == end) grow();
      int count = (int) Math.min(bytes - done, end - next);
      Platform.copyMemory(base, address + done, data, Platform.BYTE_ARRAY_OFFSET + (long) next, count);
      next += count;
      done += count;
    }
  }

  /** Appends a value of zeros. A page may hold another fit's values, which must not show in the place of a null. */
  public void addZero(int width) {
    extend(width);
    Arrays.fill(data, next - width, next, (byte) 0);
  }

  private void grow() {
    if (first.length < Slab.PAGE_BYTES) {
      data = first = Arrays.copyOf(first, 2 * first.length);
      end = first.length;
      return;
    }
    full.add(ByteBuffer.wrap(data, start, Slab.PAGE_BYTES));
    ByteBuffer page = slab.takePage();
    data = page.array();
    next = start = page.position();
    end = page.limit();
  }

  public long countBytes() {
    return (long) full.size() * Slab.PAGE_BYTES + next - start;
  }

  public List<ByteBuffer> view() {
    List<ByteBuffer> parts = new ArrayList<>(full);
    parts.add(ByteBuffer.wrap(data, start, next - start));
    return parts;
  }

  public void clear() {
    full.clear();
    data = first;
    next = start = 0;
    end = first.length;
  }
}
