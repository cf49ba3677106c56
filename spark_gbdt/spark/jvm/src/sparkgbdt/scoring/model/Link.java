package sparkgbdt.scoring.model;

import java.io.Serializable;
import java.util.Arrays;
import java.util.Locale;
import sparkgbdt.scoring.Decoder;

/**
 * Turns margins into responses, with the operations of ensemble/links.py and backends/cpu/scoring/predictor.py in their
 * order. Java neither fuses nor reorders them, so the bits are the same.
 */
public final class Link implements Serializable {
  private static final long serialVersionUID = 1L;
  private static final float MIN_EXPONENT = -60, MIN_SHARE = 0x1p-20f;
  private static final double LOG_2 = 0.6931471805599453;
  private static final double[] SERIES = new double[12]; // 1 / n!
  private static final float[] FLOAT_SERIES = new float[8];

  static {
    long factorial = 1;
    for (int order = 0; order < SERIES.length; factorial *= ++order) SERIES[order] = 1.0 / factorial;
    for (int order = 0; order < FLOAT_SERIES.length; order++) FLOAT_SERIES[order] = (float) SERIES[order];
  }

  private enum Kind { IDENTITY, LOG, LOGISTIC, SOFTMAX, SORTED }

  final boolean isAverage;
  private final Kind kind;
  private final boolean hasOrigins;

  Link(Decoder message) {
    kind = Kind.valueOf(message.text().toUpperCase(Locale.ROOT));
    isAverage = message.flag();
    hasOrigins = message.flag();
  }

  /** Replaces one row's margins with its responses, and returns the array. */
  double[] apply(double[] values) {
    if (kind == Kind.SORTED) {
      Arrays.sort(values);
    } else if (kind == Kind.LOG) {
      for (int i = 0; i < values.length; i++) {
        double mean = exp(Math.max(MIN_EXPONENT, Math.min(-MIN_EXPONENT, values[i])));
        values[i] = hasOrigins ? mean : (float) mean;
      }
    } else if (kind != Kind.IDENTITY) {
      double largest = values[0];
      for (int i = 1; i < values.length; i++) largest = Math.max(largest, values[i]);
      float total = 0;
      for (int i = 0; i < values.length; i++) {
        float weight = weigh((float) values[i], (float) largest);
        values[i] = weight;
        total += weight;
      }
      for (int i = 0; kind == Kind.SOFTMAX && i < values.length; i++) values[i] = (float) values[i] / total;
    }
    return values;
  }

  private float weigh(float margin, float largest) {
    if (isAverage) return Math.max(MIN_SHARE, Math.min(1 - MIN_SHARE, margin));
    if (kind == Kind.SOFTMAX) return exponential(margin - largest);
    float odds = exponential(-Math.abs(margin)), larger = 1 / (1 + odds);
    return margin >= 0 ? larger : odds * larger;
  }

  private static float exponential(float power) {
    float x = Math.max(power, MIN_EXPONENT);
    float twos = (float) Math.rint(x * (float) 1.44269504);
    float rest = (x - twos * (float) 0.693359375) + twos * (float) 2.12194440e-4;
    float series = FLOAT_SERIES[7];
    for (int order = 6; order >= 0; order--) series = series * rest + FLOAT_SERIES[order];
    return series * Float.intBitsToFloat((int) twos + 127 << 23);
  }

  /** The twin of `exp` in utils/exact_math.py. */
  private static double exp(double power) {
    double twos = Math.rint(power / LOG_2), rest = power - twos * LOG_2, series = SERIES[11];
    for (int order = 10; order >= 0; order--) series = series * rest + SERIES[order];
    return series * Double.longBitsToDouble((long) twos + 1023 << 52);
  }
}
