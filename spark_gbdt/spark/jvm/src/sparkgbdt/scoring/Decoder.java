package sparkgbdt.scoring;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;

/** Reads what `Message` in spark/scoring/messages.py has written: little-endian arrays, each after its length. */
public final class Decoder {
  private final ByteBuffer buffer;

  public Decoder(byte[] message) {
    buffer = ByteBuffer.wrap(message).order(ByteOrder.LITTLE_ENDIAN);
  }

  public int number() {
    return buffer.getInt();
  }

  public boolean flag() {
    return number() != 0;
  }

  public byte[] bytes() {
    byte[] values = new byte[number()];
    buffer.get(values);
    return values;
  }

  public String text() {
    return new String(bytes(), StandardCharsets.UTF_8);
  }

  public String[] texts() {
    String[] values = new String[number()];
    for (int i = 0; i < values.length; i++) values[i] = text();
    return values;
  }

  public int[] ints() {
    int[] values = new int[number()];
    take(4 * values.length).asIntBuffer().get(values);
    return values;
  }

  public long[] longs() {
    long[] values = new long[number()];
    take(8 * values.length).asLongBuffer().get(values);
    return values;
  }

  public float[] floats() {
    float[] values = new float[number()];
    take(4 * values.length).asFloatBuffer().get(values);
    return values;
  }

  public double[] doubles() {
    double[] values = new double[number()];
    take(8 * values.length).asDoubleBuffer().get(values);
    return values;
  }

  private ByteBuffer take(int bytes) {
    ByteBuffer rest = buffer.slice().order(ByteOrder.LITTLE_ENDIAN);
    buffer.position(buffer.position() + bytes);
    return rest;
  }
}
