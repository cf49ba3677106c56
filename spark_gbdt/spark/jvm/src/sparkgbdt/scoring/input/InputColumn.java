package sparkgbdt.scoring.input;

import java.io.Serializable;
import sparkgbdt.scoring.Decoder;

/** What a model knows of one input column. See `InputColumn` in features/encoders/base.py; "" stands for None. */
public final class InputColumn implements Serializable {
  private static final long serialVersionUID = 1L;

  /** In quotes, for error messages. */
  public final String name;
  /** 0 for a column of single values. */
  public final int slots;

  final String time, text, clock, zone;
  final boolean isCategorical, isEmpty, holdsIntervals;

  public InputColumn(Decoder message) {
    name = message.text();
    slots = message.number();
    time = message.text();
    text = message.text();
    clock = message.text();
    zone = message.text();
    isCategorical = message.flag();
    isEmpty = message.flag();
    holdsIntervals = message.flag();
  }
}
