package sparkgbdt.scoring.sql;

import java.lang.ref.WeakReference;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.Literal;
import org.apache.spark.sql.catalyst.expressions.codegen.CodegenContext;
import org.apache.spark.sql.types.DataTypes;
import scala.Function1;
import sparkgbdt.Scala;
import sparkgbdt.scoring.Decoder;
import sparkgbdt.scoring.plan.ScoreStrategy;

/**
 * Serves the requests of spark/scoring/functions.py on the driver: it receives models, and defines and drops the
 * temporary functions that score with them. A request may be repeated with no harm.
 *
 * <p>A model becomes a broadcast, which only functions and plans hold on to. When the last of them is gone, Spark
 * removes it from the driver and the executors.
 */
public final class Registry {
  private static final String CHECK = "gbdt_check";
  private static final Map<String, WeakReference<Broadcast<byte[]>>> BROADCASTS = new HashMap<>();
  private static final Map<String, Map<Integer, byte[]>> UPLOADS = new HashMap<>();

  private Registry() {}

  /** Returns "done", or "upload" if a function cannot be defined before its model has been uploaded. */
  public static synchronized String serve(SparkSession session, Map<String, String> request) {
    if (request.get("action").equals("check")) return check(session);
    if (request.get("action").equals("upload")) {
      Map<Integer, byte[]> parts = UPLOADS.computeIfAbsent(request.get("upload"), absent -> new TreeMap<>());
      parts.put(Integer.valueOf(request.get("index")), decode(request.get("part")));
      return "done";
    }
    if (request.get("action").equals("drop")) {
      for (String name : request.get("names").split(",")) session.sessionState().catalog().dropTempFunction(name, true);
      return "done";
    }
    Broadcast<byte[]> model = findBroadcast(session, request.get("model"), UPLOADS.remove(request.get("upload")));
    if (model == null) return "upload";
    String name = new String(decode(request.get("name")), StandardCharsets.UTF_8);
    Signature signature = new Signature(new Decoder(decode(request.get("signature"))));
    define(session, name, new CallBuilder(name, request.get("output"), request.get("digest"), signature, model));
    ScoreStrategy.install(session);
    return "done";
  }

  /** Makes the private calls of Spark that scoring needs. Returns "done", or the error of one that does not link. */
  private static String check(SparkSession session) {
    try {
      List<Expression> arguments = Collections.singletonList(new Literal(0, DataTypes.IntegerType));
      Margins margins = new Margins(null, Call.typesOf(arguments), null, null);
      Call call = new Call(new RowFunction(CHECK, "", margins, new Output()), Scala.toSeq(arguments));
      call.canonicalized().genCode(new CodegenContext());
      ScoreStrategy.check(call);
      define(session, CHECK, new CallBuilder(CHECK, "", "", null, null));
      session.sessionState().catalog().dropTempFunction(CHECK, true);
      return "done";
    } catch (LinkageError error) {
      return error.toString();
    }
  }

  @SuppressWarnings({"unchecked", "rawtypes"}) // the builder's argument has another class in each Scala
  private static void define(SparkSession session, String name, Function1 builder) {
    session.sessionState().functionRegistry().createOrReplaceTempFunction(name, builder, "java_udf");
  }

  private static Broadcast<byte[]> findBroadcast(SparkSession session, String digest, Map<Integer, byte[]> parts) {
    String key = session.sparkContext().applicationId() + digest;
    BROADCASTS.values().removeIf(reference -> reference.get() == null);
    Broadcast<byte[]> broadcast = BROADCASTS.containsKey(key) ? BROADCASTS.get(key).get() : null;
    if (broadcast != null || parts == null) return broadcast;
    ByteBuffer whole = ByteBuffer.allocate(parts.values().stream().mapToInt(part -> part.length).sum());
    parts.values().forEach(whole::put);
    parts.clear();
    broadcast = JavaSparkContext.fromSparkContext(session.sparkContext()).broadcast(whole.array());
    BROADCASTS.put(key, new WeakReference<>(broadcast));
    return broadcast;
  }

  private static byte[] decode(String text) {
    return Base64.getDecoder().decode(text);
  }
}
