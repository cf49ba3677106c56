package sparkgbdt.scoring.sql;

import java.math.BigInteger;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.HashMap;
import java.util.Map;
import java.util.StringJoiner;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.GetStructField;
import org.apache.spark.sql.catalyst.expressions.NamedExpression;
import org.apache.spark.sql.types.Metadata;
import sparkgbdt.scoring.BadInput;
import sparkgbdt.scoring.Decoder;

/**
 * What the ML metadata of a model's column said in training, to be compared with that of an argument in SQL. For
 * `transform`, ensemble/slot_matching.py and ensemble/indexers.py do this.
 */
final class MlMetadata {
  private static final String ESCAPED = "\"\\\b\f\n\r\t", ESCAPES = "\"\\bfnrt";

  private final String column; // in quotes
  private final String[] slotNames; // with "" for a slot that has none; empty if none has
  private final int[] indexedSlots;
  private final String[] indexers; // for each of those: the length and the digest of its list of values

  MlMetadata(String column, Decoder message) {
    this.column = column;
    slotNames = message.texts();
    indexedSlots = message.ints();
    indexers = message.texts();
  }

  /**
   * Returns the argument's slot for each of the model's, or no slots if they are the same or either has no names. It
   * throws if the metadata shows that the argument holds other features or indexes.
   */
  int[] match(Expression argument) {
    Metadata attribute = child(metadataOf(argument), "ml_attr"), groups = child(attribute, "attrs");
    Map<Integer, Metadata> slots = new HashMap<>();
    Map<String, Integer> named = new HashMap<>();
    for (String group : new String[] {"numeric", "nominal", "binary"}) {
      for (Metadata slot : groups.contains(group) ? groups.getMetadataArray(group) : new Metadata[0]) {
        if (!slot.contains("idx")) continue;
        if (group.equals("nominal")) slots.put((int) slot.getLong("idx"), slot);
        if (slot.contains("name")) named.put(slot.getString("name"), (int) slot.getLong("idx"));
      }
    }
    named.remove("");
    int[] order = orderByNames(named);
    for (int i = 0; i < indexers.length; i++) {
      int slot = order.length == 0 ? indexedSlots[i] : order[indexedSlots[i]];
      if (slots.containsKey(slot)) checkIndexer("Slot " + slot + " of column ", slots.get(slot), indexers[i]);
      else checkIndexer("Column ", attribute, indexers[i]);
    }
    return order;
  }

  private int[] orderByNames(Map<String, Integer> given) {
    int[] order = new int[slotNames.length];
    String absent = null;
    boolean hasAny = false, hasMoved = false, hasUnnamed = false;
    for (int slot = 0; slot < order.length; slot++) {
      order[slot] = given.getOrDefault(slotNames[slot], slot);
      hasMoved |= order[slot] != slot;
      hasUnnamed |= slotNames[slot].isEmpty();
      if (given.containsKey(slotNames[slot])) hasAny = true;
      else if (!slotNames[slot].isEmpty()) absent = slotNames[slot];
      if (order[slot] < 0 || order[slot] >= order.length) throw refuse("has more slots than the model takes");
    }
    boolean isFromMatrix = !hasAny && order.length > 0 && slotNames[0].equals("f0");
    if (given.isEmpty() || isFromMatrix || absent == null && !hasMoved) return new int[0];
    if (absent == null && !hasUnnamed) return order;
    throw refuse(absent == null ? "has its slots in another order" : "has no slot " + BadInput.show(absent));
  }

  private BadInput refuse(String finding) {
    return new BadInput("Column " + column + " " + finding + ", so it may hold other features than in training. "
        + "Build it with the fitted indexers, encoders and assembler that the model was trained with.");
  }

  /** Throws unless the attribute's values begin with the known ones. Further values are simply unseen. */
  private void checkIndexer(String subject, Metadata attribute, String known) {
    String[] values = attribute.contains("vals") ? attribute.getStringArray("vals") : new String[0];
    if (values.length == 0 || !known.matches("\\d{1,9}:.*")) return;
    int count = Math.min(values.length, Integer.parseInt(known.split(":")[0]));
    StringJoiner json = new StringJoiner(", ", "[", "]");
    for (int i = 0; i < count; i++) json.add(toJson(values[i]));
    if (!(count + ":" + digest(json.toString())).equals(known)) {
      throw new BadInput(subject + column + " was indexed with another list of values than in training, so its "
          + "indexes may stand for other categories. Build it with the fitted indexer that the model was trained "
          + "with, or train on the raw column.");
    }
  }

  /** Quotes a text as Python's `json.dumps` does. */
  private static String toJson(String text) {
    StringBuilder json = new StringBuilder("\"");
    for (char character : text.toCharArray()) {
      if (ESCAPED.indexOf(character) >= 0) json.append('\\').append(ESCAPES.charAt(ESCAPED.indexOf(character)));
      else if (character < ' ' || character > '~') json.append('\\').append(String.format("u%04x", (int) character));
      else json.append(character);
    }
    return json.append('"').toString();
  }

  private static String digest(String text) {
    try {
      byte[] digest = MessageDigest.getInstance("SHA-256").digest(text.getBytes(StandardCharsets.UTF_8));
      return String.format("%064x", new BigInteger(1, digest)).substring(0, 16);
    } catch (NoSuchAlgorithmException error) {
      throw new IllegalStateException(error);
    }
  }

  private static Metadata metadataOf(Expression argument) {
    if (argument instanceof NamedExpression) return ((NamedExpression) argument).metadata();
    if (!(argument instanceof GetStructField)) return Metadata.empty();
    GetStructField field = (GetStructField) argument;
    return field.childSchema().fields()[field.ordinal()].metadata();
  }

  private static Metadata child(Metadata parent, String key) {
    return parent.contains(key) ? parent.getMetadata(key) : Metadata.empty();
  }
}
