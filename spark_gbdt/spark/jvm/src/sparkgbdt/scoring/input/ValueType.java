package sparkgbdt.scoring.input;

import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.types.BooleanType;
import org.apache.spark.sql.types.ByteType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DateType;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.sql.types.DoubleType;
import org.apache.spark.sql.types.FloatType;
import org.apache.spark.sql.types.IntegerType;
import org.apache.spark.sql.types.LongType;
import org.apache.spark.sql.types.NullType;
import org.apache.spark.sql.types.ShortType;
import org.apache.spark.sql.types.StringType;
import org.apache.spark.sql.types.TimestampNTZType;
import org.apache.spark.sql.types.TimestampType;
import sparkgbdt.scoring.model.Feature;

/** The types of single values that a feature can come from, and how those that are numbers are read. */
enum ValueType {
  NULL(NullType.class, ""),
  BOOLEAN(BooleanType.class, ""),
  BYTE(ByteType.class, ""),
  SHORT(ShortType.class, ""),
  INT(IntegerType.class, ""),
  LONG(LongType.class, ""),
  FLOAT(FloatType.class, ""),
  DOUBLE(DoubleType.class, ""),
  DECIMAL(DecimalType.class, ""),
  STRING(StringType.class, ""),
  DATE(DateType.class, "date"),
  INSTANT(TimestampType.class, "timestamp"),
  WALL_TIME(TimestampNTZType.class, "timestamp");

  final String time; // as in `InputColumn`
  private final Class<?> sparkType;

  ValueType(Class<?> sparkType, String time) {
    this.sparkType = sparkType;
    this.time = time;
  }

  /** Returns null for any other type. */
  static ValueType of(DataType type) {
    for (ValueType known : values()) {
      if (known.sparkType.isInstance(type)) return known;
    }
    return null;
  }

  boolean isNumber() {
    return this != STRING && time.isEmpty();
  }

  /** Encodes a number or a date that is not null. `type` is its Spark type, and `typeName` that of its column. */
  float encode(SpecializedGetters row, int at, DataType type, String typeName, Feature feature) {
    if (this == DOUBLE) return feature.ofFloat(row.getDouble(at), Double.SIZE, typeName);
    if (this == FLOAT) return feature.ofFloat(row.getFloat(at), Float.SIZE, typeName);
    if (this == DECIMAL) return feature.ofDecimal(readDecimal(row, at, type), typeName);
    return feature.ofInteger(readInteger(row, at), typeName);
  }

  long readInteger(SpecializedGetters row, int at) {
    if (this == INT || this == DATE) return row.getInt(at);
    if (this == LONG) return row.getLong(at);
    if (this == BOOLEAN) return row.getBoolean(at) ? 1 : 0;
    return this == SHORT ? row.getShort(at) : row.getByte(at);
  }

  static Decimal readDecimal(SpecializedGetters row, int at, DataType type) {
    return row.getDecimal(at, ((DecimalType) type).precision(), ((DecimalType) type).scale());
  }
}
