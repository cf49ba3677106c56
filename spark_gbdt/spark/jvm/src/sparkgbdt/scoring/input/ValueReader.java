package sparkgbdt.scoring.input;

import java.time.ZoneId;
import java.util.regex.Pattern;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.scoring.model.Column;
import sparkgbdt.scoring.model.Feature;
import sparkgbdt.scoring.model.Row;

/** Encodes a column of single values: numbers, categories, dates or timestamps, any of which may come as text. */
final class ValueReader extends ColumnReader {
  private static final long serialVersionUID = 1L;
  private static final Pattern WHOLE_END = Pattern.compile("\\.0([,\\])])"); // pandas writes (0, 1] as (0.0, 1.0] too

  final ValueType valueType;
  final DataType type;
  private final boolean isCategory, isDate, isTimestamp, hasMicros;
  private final ZoneId zone; // in which the input is converted to the model's clock; null if it need not be

  ValueReader(InputColumn column, DataType type, ZoneId sessionZone) {
    super(column, type);
    this.type = type;
    valueType = ValueType.of(type);
    hasMicros = valueType.time.equals("timestamp");
    isCategory = column.isCategorical && column.time.isEmpty();
    isDate = column.time.equals("date");
    isTimestamp = column.time.equals("timestamp");
    if (valueType == ValueType.INSTANT) {
      zone = column.clock.equals("wall") ? sessionZone : null;
    } else {
      boolean isUtc = column.zone.isEmpty() || column.zone.equals("UTC");
      boolean converts = valueType == ValueType.STRING || column.clock.equals("instant");
      zone = converts && isTimestamp && !isUtc ? ZoneId.of(column.zone, ZoneId.SHORT_IDS) : null;
    }
  }

  @Override
  public void read(InternalRow row, int at, Column target, Row out) {
    out.set(target.first, encode(row, at, target.features[0]));
  }

  /** Encodes a value that is not null. */
  float encode(InternalRow row, int at, Feature feature) {
    if (valueType == ValueType.STRING) return ofText(row.getUTF8String(at), feature);
    return hasMicros ? ofTime(row.getLong(at), feature) : valueType.encode(row, at, type, typeName, feature);
  }

  @Override
  double readSeconds(InternalRow row, int at) {
    if (valueType != ValueType.STRING) return toSeconds(row.getLong(at));
    String text = Texts.trim(column.name, row.getUTF8String(at));
    return text == null ? Double.NaN : Times.toSeconds(Times.parseTimestamp(column, text, zone));
  }

  private double toSeconds(long micros) {
    return Times.toSeconds(zone == null ? micros : Times.convert(micros, zone, valueType == ValueType.WALL_TIME));
  }

  private float ofTime(long micros, Feature feature) {
    if (isDate) { // pandas parses the text of dates to timestamps at midnight
      if (micros % Times.MICROS_PER_DAY != 0) throw refuseTime(column, typeName);
      return feature.ofInteger(micros / Times.MICROS_PER_DAY, typeName);
    }
    return feature.ofSeconds(toSeconds(micros));
  }

  private float ofText(UTF8String value, Feature feature) {
    if (isCategory) {
      if (column.holdsIntervals) value = UTF8String.fromString(WHOLE_END.matcher(value.toString()).replaceAll("$1"));
      return feature.ofCategory(value, typeName);
    }
    String text = Texts.trim(column.name, value);
    if (text == null) return Float.NaN;
    if (isDate) return feature.ofInteger(Times.parseDate(column, text), typeName);
    if (isTimestamp) return feature.ofSeconds(Times.toSeconds(Times.parseTimestamp(column, text, zone)));
    Number number = Texts.parseNumber(column.name, text, column.text);
    if (number instanceof Long) return feature.ofInteger(number.longValue(), typeName);
    return feature.ofFloat(number.doubleValue(), Double.SIZE, typeName);
  }
}
