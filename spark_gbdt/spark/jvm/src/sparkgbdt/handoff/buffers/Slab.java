package sparkgbdt.handoff.buffers;

import java.lang.ref.SoftReference;
import java.nio.ByteBuffer;
import java.util.Deque;
import java.util.concurrent.ConcurrentLinkedDeque;

/**
 * The memory of one task's block, which its columns take page by page.
 *
 * <p>It is one large array, which the garbage collector does not copy as it would many small ones. Later tasks reuse
 * it, unless the JVM has needed the memory meanwhile.
 */
public final class Slab {
  static final int PAGE_BYTES = 32 << 10;

  private static final Deque<SoftReference<byte[]>> IDLE = new ConcurrentLinkedDeque<>();

  private final int size;
  private byte[] memory; // null until a page is needed, which in a small task is never
  private int used;

  public Slab(int blockBytes) {
    size = blockBytes - PAGE_BYTES; // so that the array's header does not take a further region of the heap
  }

  /** Returns a page, which lies between the buffer's position and its limit, and may hold old values. */
  ByteBuffer takePage() {
    if (size - used < PAGE_BYTES) return ByteBuffer.allocate(PAGE_BYTES);
    if (memory == null) memory = findMemory();
    used += PAGE_BYTES;
    return ByteBuffer.wrap(memory, used - PAGE_BYTES, PAGE_BYTES);
  }

  private byte[] findMemory() {
    for (SoftReference<byte[]> idle; (idle = IDLE.pollFirst()) != null; ) {
      byte[] found = idle.get();
      if (found != null && found.length == size) return found;
    }
    return new byte[size];
  }

  /** Takes back all pages. */
  public void clear() {
    used = 0;
  }

  /** Gives the memory to later tasks. No page may be in use. */
  public void release() {
    if (memory != null) IDLE.addFirst(new SoftReference<>(memory));
    memory = null;
  }
}
