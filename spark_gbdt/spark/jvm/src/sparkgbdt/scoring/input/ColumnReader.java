package sparkgbdt.scoring.input;

import java.io.Serializable;
import java.time.ZoneId;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.types.UserDefinedType;
import sparkgbdt.scoring.BadInput;
import sparkgbdt.scoring.model.Column;
import sparkgbdt.scoring.model.Row;

/** Encodes one of a model's columns from values of one Spark type. The twin of `Encoder` in features/encoders/. */
public abstract class ColumnReader implements Serializable {
  private static final long serialVersionUID = 1L;
  private static final String VECTOR = "struct<type:tinyint,size:int,indices:array<int>,values:array<double>>";

  final InputColumn column;
  final String typeName;

  ColumnReader(InputColumn column, DataType type) {
    this.column = column;
    typeName = type.simpleString();
  }

  /**
   * Returns the reader for this type, or throws if the column cannot have it.
   *
   * @param order the input's slot for each of the model's, or empty if they are the same
   */
  public static ColumnReader of(InputColumn column, DataType type, int[] order, ZoneId sessionZone) {
    ValueType single = ValueType.of(type);
    if (single == ValueType.NULL || single != null && column.isEmpty) return new Missing(column, type);
    ValueType element = type instanceof ArrayType ? ValueType.of(((ArrayType) type).elementType()) : null;
    String start = "Column " + column.name + " has type " + type.simpleString();
    if (single == null && !isVector(type) && (element == null || !element.isNumber())) {
      throw new BadInput(start + ", which cannot be a feature.");
    }
    String time = single == null ? "" : single.time;
    boolean isMidnight = single == ValueType.WALL_TIME && column.time.equals("date") && !column.text.isEmpty();
    if (!time.equals(column.time) && single != ValueType.STRING && !isMidnight) {
      throw refuseTime(column, type.simpleString());
    }
    if ((single == null) != (column.slots > 0)) {
      String shape = column.slots == 0 ? "single values" : "arrays of " + column.slots + " values";
      throw new BadInput(start + ", but the model takes " + shape + " there.");
    }
    return single == null ? new SlotReader(column, type, order) : new ValueReader(column, type, sessionZone);
  }

  public static boolean isVector(DataType type) {
    DataType stored = type instanceof UserDefinedType ? ((UserDefinedType<?>) type).sqlType() : type;
    return stored instanceof StructType && stored.catalogString().equals(VECTOR);
  }

  static BadInput refuseTime(InputColumn column, String typeName) {
    String trainedOn = column.time.isEmpty() ? "numbers or strings" : column.time + "s";
    return new BadInput(
        "Column " + column.name + " has type " + typeName + ", but the model was trained on " + trainedOn + " there.");
  }

  /** Sets the features of `target` in `out`, from a value of `row` that is not null. */
  public abstract void read(InternalRow row, int at, Column target, Row out);

  /** Returns the exact seconds of a timestamp that is not null, for a formula, or NaN if it is missing all the same. */
  double readSeconds(InternalRow row, int at) {
    return Double.NaN;
  }

  /** A column that had no value in training, or that has none now. */
  private static final class Missing extends ColumnReader {
    private static final long serialVersionUID = 1L;

    Missing(InputColumn column, DataType type) {
      super(column, type);
    }

    @Override
    public void read(InternalRow row, int at, Column target, Row out) {
      out.setMissing(target);
    }
  }
}
