package sparkgbdt.scoring.batch;

import java.util.Arrays;
import org.apache.spark.unsafe.Platform;
import sparkgbdt.scoring.input.BinaryRows;
import sparkgbdt.scoring.sql.Output;

/**
 * Writes a batch of scored rows, with the bytes that a projection of Spark would give. Its generated code would be new
 * to the JIT in every query, and be discarded again when the first task ends.
 */
final class RowWriter {
  // A dense Vector is a struct of four fields: its kind, two nulls, and its values.
  private static final int VECTOR_WORDS = 5;
  private static final long VECTOR_NULLS = 0b0110;
  private static final byte DENSE = 1;

  final BinaryRows rows;
  private final RowLayout layout;

  RowWriter(RowLayout layout) {
    this.layout = layout;
    rows = new BinaryRows(layout.sources.length);
  }

  void write(BinaryRows input, double[][] margins) {
    for (int row = 0; row < input.count; row++) rows.starts[row + 1] = writeOthers(input, row, margins[row]);
    rows.count = input.count;
    for (int field : layout.copiedWords) copyWords(input, layout.sources[field], field);
  }

  private void copyWords(BinaryRows input, int source, int field) {
    for (int row = 0; row < input.count; row++) {
      rows.words[rows.find(row, field)] = input.words[input.find(row, source)];
      if (input.isNull(row, source)) setNull(row, field);
    }
  }

  /** Begins a row, writes the fields that `copyWords` does not, and returns the row's end. */
  private int writeOthers(BinaryRows input, int row, double[] margins) {
    int start = rows.starts[row], end = start + rows.header + layout.sources.length;
    rows.reserve(end);
    for (int word = start; word < start + rows.header; word++) rows.words[word] = 0;
    for (int field : layout.others) {
      Output output = layout.outputs[field];
      if (output == null) end = copyBytes(input, row, field, end);
      else if (output.isNumber()) rows.words[rows.find(row, field)] = toBits(output.computeNumber(margins.clone()));
      else end = writeNumbers(output.computeNumbers(margins.clone()), output.isVector, row, field, end);
    }
    return end;
  }

  /** Appends a value of variable size at `first`, and returns its end, like `writeNumbers`. */
  private int copyBytes(BinaryRows input, int row, int field, int first) {
    int source = layout.sources[field], reserved = layout.reservedBytes[field];
    boolean isNull = input.isNull(row, source), isAbsent = isNull && reserved == 0;
    long place = isAbsent ? 0 : input.words[input.find(row, source)];
    int size = (int) place, end = first + (Math.max(size, reserved) + 7 >>> 3);
    rows.reserve(end);
    for (int word = first + (size >>> 3); word < end; word++) rows.words[word] = 0;
    long offset = BinaryRows.offsetOf(input.starts[row]) + (place >>> 32);
    Platform.copyMemory(input.words, offset, rows.words, BinaryRows.offsetOf(first), size);
    rows.words[rows.find(row, field)] = isAbsent ? 0 : toPlace(first - rows.starts[row], size);
    if (isNull) setNull(row, field);
    return end;
  }

  /** An array is its length, its null bits and its values. */
  private int writeNumbers(double[] values, boolean isVector, int row, int field, int first) {
    int array = isVector ? first + VECTOR_WORDS : first, firstValue = array + 1 + (values.length + 63 >>> 6);
    int end = firstValue + values.length;
    rows.reserve(end);
    long[] words = rows.words;
    Arrays.fill(words, first, firstValue, 0);
    if (isVector) {
      words[first] = VECTOR_NULLS;
      Platform.putByte(words, BinaryRows.offsetOf(first + 1), DENSE);
      words[array - 1] = toPlace(VECTOR_WORDS, 8 * (end - array));
    }
    words[array] = values.length;
    for (int at = 0; at < values.length; at++) words[firstValue + at] = toBits(values[at]);
    words[rows.find(row, field)] = toPlace(first - rows.starts[row], 8 * (end - first));
    return end;
  }

  private void setNull(int row, int field) {
    rows.words[rows.starts[row] + (field >> 6)] |= 1L << field;
  }

  private static long toPlace(int word, int bytes) {
    return 8L * word << 32 | bytes;
  }

  private static long toBits(double value) {
    return Double.doubleToRawLongBits(value);
  }
}
