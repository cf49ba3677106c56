package sparkgbdt.scoring.sql;

import sparkgbdt.scoring.Decoder;
import sparkgbdt.scoring.input.InputColumn;
import sparkgbdt.scoring.model.Outputs;

/** What the driver needs to plan a call of a model: its parameters and outputs. See spark/scoring/messages.py. */
final class Signature {
  final InputColumn[] columns;
  final int[][] slotOrders; // by column: the input's slot for each of the model's, or empty if they are the same
  final MlMetadata[] metadata; // by column
  final String offset; // its name in quotes, or ""
  final String[] names; // of the columns, and then of any offset
  final String[][] paths; // the parts of each name, for a nested field
  final Outputs outputs;
  final String labelType;
  final String[] labels; // by class index

  Signature(Decoder message) {
    columns = new InputColumn[message.number()];
    slotOrders = new int[columns.length][];
    metadata = new MlMetadata[columns.length];
    for (int i = 0; i < columns.length; i++) {
      columns[i] = new InputColumn(message);
      slotOrders[i] = message.ints();
      metadata[i] = new MlMetadata(columns[i].name, message);
    }
    offset = message.text();
    names = message.texts();
    paths = new String[names.length][];
    for (int i = 0; i < names.length; i++) paths[i] = message.texts();
    outputs = new Outputs(message);
    labelType = message.text();
    labels = message.texts();
  }
}
