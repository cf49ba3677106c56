package sparkgbdt.handoff.arrow;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.vectorized.ColumnarBatch;
import sparkgbdt.handoff.buffers.Slab;

/** Collects rows column by column, and gives them as an Arrow stream of one record batch. */
public final class Batch {
  private final Column[] columns;
  private final Slab slab;

  /** `forms` has a letter for each column, as in `HandOff`. The batch will hold `blockBytes`. */
  public Batch(StructType schema, String forms, int blockBytes) {
    slab = new Slab(blockBytes);
    columns = new Column[schema.fields().length];
    for (int index = 0; index < columns.length; index++) {
      columns[index] = makeColumn(schema.fields()[index].dataType(), forms.charAt(index));
    }
  }

  private Column makeColumn(DataType type, char form) {
    if (form == 'd') return new DictionaryColumn(slab);
    return form == 'q' ? new QuotientColumn((DecimalType) type, slab) : Column.of(type, slab);
  }

  /** Adds a tile's rows, and empties it. */
  public void takeRows(Tile tile) {
    tile.seal();
    for (int index = 0; index < columns.length; index++) columns[index].addRows(tile, index);
    tile.clear();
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
    slab.clear();
  }

  /** Empties the batch, and gives its memory to later tasks. */
  public void release() {
    clear();
    slab.release();
  }
}
