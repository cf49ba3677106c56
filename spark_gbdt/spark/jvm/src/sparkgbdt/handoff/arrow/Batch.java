package sparkgbdt.handoff.arrow;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.BitSet;
import java.util.List;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.vectorized.ColumnarBatch;

/** Collects rows column by column, and gives them as an Arrow stream of one record batch. */
public final class Batch {
  private final Column[] columns;

  /** The string columns whose numbers are in `dictionaries` are dictionary-encoded. */
  public Batch(StructType schema, BitSet dictionaries) {
    columns = new Column[schema.fields().length];
    for (int index = 0; index < columns.length; index++) {
      columns[index] = dictionaries.get(index) ? new DictionaryColumn() : Column.of(schema.fields()[index].dataType());
    }
  }

  public void addRows(UnsafeRow[] rows, int count) {
    for (int index = 0; index < columns.length; index++) columns[index].addRows(rows, count, index);
  }

  /** Adds a range of a batch's rows. `ordinals` says which of its vectors each column takes. */
  public void addVectors(ColumnarBatch batch, int[] ordinals, int first, int count) {
    for (int index = 0; index < columns.length; index++) {
      columns[index].addVector(batch.column(ordinals[index]), first, count);
    }
  }

  public int countRows() {
    return columns[0].length;
  }

  public long countBytes() {
    long bytes = 0;
    for (Column column : columns) bytes += column.countBytes();
    return bytes;
  }

  /** Returns the parts of the stream, which are valid until the batch changes. `schema` is its first message. */
  public List<ByteBuffer> toStream(byte[] schema) {
    List<ByteBuffer> stream = new ArrayList<>();
    stream.add(ByteBuffer.wrap(schema));
    long position = schema.length;
    int dictionaryId = 0;
    Message rows = new Message();
    for (Column column : columns) {
      column.describe(rows);
      if (column instanceof DictionaryColumn) {
        Column dictionary = ((DictionaryColumn) column).dictionary;
        Message values = new Message();
        dictionary.describe(values);
        position = values.appendTo(stream, position, dictionary.length, dictionaryId++);
      }
    }
    rows.appendTo(stream, position, countRows(), Message.NO_DICTIONARY);
    return stream;
  }

  public void clear() {
    for (Column column : columns) column.clear();
  }
}
