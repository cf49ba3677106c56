package sparkgbdt.scoring.batch;

import java.io.Serializable;
import java.util.stream.IntStream;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.UserDefinedType;
import sparkgbdt.scoring.sql.Output;

/** Says what each field of a scored row is: a field of the input, or an output of the model. */
public final class RowLayout implements Serializable {
  private static final long serialVersionUID = 1L;
  private static final int MUTABLE_BYTES = 16; // what Spark reserves for a wide decimal or an interval, even a null one

  final int inputFields;
  final int[] sources; // by field, like the next two: the input's field, or -1
  public final Output[] outputs; // or null
  final int[] reservedBytes;
  final int[] copiedWords, others; // the fields that are one word of the input, and the rest

  public RowLayout(DataType[] inputTypes, int[] sources, Output[] outputs) {
    inputFields = inputTypes.length;
    this.sources = sources;
    this.outputs = outputs;
    reservedBytes = new int[sources.length];
    boolean[] isWord = new boolean[sources.length];
    for (int field = 0; field < sources.length; field++) {
      if (sources[field] < 0) continue;
      DataType type = inputTypes[sources[field]];
      while (type instanceof UserDefinedType) type = ((UserDefinedType<?>) type).sqlType();
      isWord[field] = UnsafeRow.isFixedLength(type);
      reservedBytes[field] = UnsafeRow.isMutable(type) ? MUTABLE_BYTES : 0;
    }
    copiedWords = IntStream.range(0, sources.length).filter(field -> isWord[field]).toArray();
    others = IntStream.range(0, sources.length).filter(field -> !isWord[field]).toArray();
  }
}
