package sparkgbdt.handoff.arrow;

import java.util.Arrays;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.types.StructType;
import sparkgbdt.handoff.buffers.Slab;

/** Structs, such as Vectors, as one column for each field. */
final class StructColumn extends Column {
  private final Column[] fields;

  StructColumn(StructType type, Slab slab) {
    fields = Arrays.stream(type.fields()).map(field -> Column.of(field.dataType(), slab)).toArray(Column[]::new);
  }

  @Override
  void storeValue(SpecializedGetters source, int ordinal) {
    InternalRow struct = source.getStruct(ordinal, fields.length);
    for (int index = 0; index < fields.length; index++) fields[index].add(struct, index);
  }

  @Override
  void storeNull() {
    for (Column field : fields) field.addNull();
  }

  @Override
  void describeValues(Message message) {
    for (Column field : fields) field.describe(message);
  }

  @Override
  void clearValues() {
    for (Column field : fields) field.clear();
  }

  @Override
  long countBytes() {
    long bytes = 0;
    for (Column field : fields) bytes += field.countBytes();
    return bytes;
  }
}
