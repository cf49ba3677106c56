package sparkgbdt.scoring.model;

import java.io.Serializable;
import sparkgbdt.scoring.Decoder;

/**
 * Computes what a user sees from one row's margins. The twin of spark/executor/score_results.py. Each method may
 * overwrite the margins.
 */
public final class Outputs implements Serializable {
  private static final long serialVersionUID = 1L;

  private final Link link;
  private final boolean isClassifier;
  private final boolean isReversed; // a binary model predicts label 0
  private final int mainOutput; // of a regression
  private final double[] thresholds; // empty if there are none

  public Outputs(Decoder message) {
    link = new Link(message);
    isClassifier = message.flag();
    isReversed = message.flag();
    mainOutput = message.number();
    thresholds = message.doubles();
  }

  /** Returns each class's margin, or a random forest's class shares. */
  public double[] raw(double[] margins) {
    if (!link.isAverage) return byClass(margins, -margins[0]);
    for (int i = 0; i < margins.length; i++) margins[i] = Math.max(0, Math.min(1, margins[i]));
    return byClass(margins, 1 - margins[0]);
  }

  public double[] probabilities(double[] margins) {
    double[] responses = link.apply(margins);
    return byClass(responses, 1 - responses[0]);
  }

  /** Returns a regression's main output, or the index of the largest raw prediction or probability / threshold. */
  public double prediction(double[] margins) {
    if (!isClassifier) return link.apply(margins)[mainOutput];
    double[] scores = thresholds.length == 0 ? raw(margins) : probabilities(margins);
    for (int i = 0; i < thresholds.length; i++) scores[i] /= thresholds[i];
    int best = 0;
    for (int i = 1; i < scores.length; i++) {
      if (scores[i] > scores[best] || Double.isNaN(scores[best])) best = i;
    }
    return best;
  }

  /** Returns every output of a regression, or a 0 or 1 for each of a row's labels. */
  public double[] all(double[] margins) {
    double[] values = link.apply(margins);
    for (int i = 0; isClassifier && i < values.length; i++) {
      values[i] = values[i] > (thresholds.length == 0 ? 0.5 : thresholds[i]) ? 1 : 0;
    }
    return values;
  }

  /** Gives a binary model's one value the other class's beside it. */
  private double[] byClass(double[] values, double other) {
    if (values.length > 1) return values;
    return isReversed ? new double[] {values[0], other} : new double[] {other, values[0]};
  }
}
