package sparkgbdt.scoring.sql;

import java.io.Serializable;
import java.util.Locale;
import org.apache.spark.ml.linalg.SQLDataTypes;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeArrayData;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.scoring.model.Outputs;

/** One of a model's outputs, as a value of a Spark type. */
public final class Output implements Serializable {
  private static final long serialVersionUID = 1L;
  private static final Byte DENSE = 1;

  enum Kind { MARGINS, RAW, PROBABILITY, PREDICTION, ALL, LABEL }

  public final boolean isVector;
  final Kind kind;
  final DataType type;
  private final Outputs outputs;
  private final Object[] labels;

  /** The margins themselves. */
  Output() {
    kind = Kind.MARGINS;
    type = DataTypes.createArrayType(DataTypes.DoubleType, false);
    outputs = null;
    isVector = false;
    labels = null;
  }

  /** `asVector` says whether several numbers are a Vector or an array. */
  Output(String name, Signature signature, boolean asVector) {
    kind = Kind.valueOf(name.toUpperCase(Locale.ROOT));
    outputs = signature.outputs;
    isVector = asVector;
    labels = new Object[kind == Kind.LABEL ? signature.labels.length : 0];
    DataType labelType = DataTypes.StringType;
    for (int i = 0; i < labels.length; i++) {
      String label = signature.labels[i];
      if (signature.labelType.equals("bool")) {
        labelType = DataTypes.BooleanType;
        labels[i] = Boolean.valueOf(label);
      } else if (signature.labelType.equals("int")) {
        labelType = DataTypes.IntegerType;
        labels[i] = Integer.valueOf(label);
      } else {
        labels[i] = UTF8String.fromString(label);
      }
    }
    DataType several = isVector ? SQLDataTypes.VectorType() : DataTypes.createArrayType(DataTypes.DoubleType, false);
    type = kind == Kind.LABEL ? labelType : kind == Kind.PREDICTION ? DataTypes.DoubleType : several;
  }

  public boolean isLabel() {
    return kind == Kind.LABEL;
  }

  public boolean isNumber() {
    return kind == Kind.PREDICTION;
  }

  /** Like the next two, it may overwrite the margins. */
  public double computeNumber(double[] margins) {
    return outputs.prediction(margins);
  }

  public double[] computeNumbers(double[] margins) {
    if (kind == Kind.RAW) return outputs.raw(margins);
    if (kind == Kind.PROBABILITY) return outputs.probabilities(margins);
    return kind == Kind.ALL ? outputs.all(margins) : margins;
  }

  Object compute(double[] margins) {
    if (isNumber()) return computeNumber(margins);
    if (isLabel()) return labels[(int) computeNumber(margins)];
    UnsafeArrayData array = UnsafeArrayData.fromPrimitiveArray(computeNumbers(margins));
    return isVector ? new GenericInternalRow(new Object[] {DENSE, null, null, array}) : array;
  }
}
