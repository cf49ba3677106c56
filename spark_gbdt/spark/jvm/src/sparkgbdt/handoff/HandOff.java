package sparkgbdt.handoff;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Predicate;
import java.util.function.Supplier;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.spark.SparkContext;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.rdd.DeterministicLevel;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.execution.QueryExecution;
import org.apache.spark.sql.execution.SQLExecution;
import org.apache.spark.sql.types.MetadataBuilder;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.storage.StorageLevel;
import scala.Option;
import scala.Tuple2;
import scala.reflect.ClassTag$;
import scala.runtime.AbstractFunction0;
import sparkgbdt.Scala;
import sparkgbdt.handoff.plan.ColumnarPlan;
import sparkgbdt.handoff.plan.Tasks;

/**
 * The driver's side of a hand-off: a job in which each task stores its rows as blocks on its own executor.
 *
 * <p>Only the blocks that a partition's accepted result names are read, so retried and speculative tasks add no row.
 */
public final class HandOff implements AutoCloseable {
  private static final int MAX_JOBS = 4; // after that, the workers report the loss, and the fit starts again

  private final Dataset<Row> frame;
  private final SparkContext context;
  private final Broadcast<byte[]> arrowSchema; // its id names the blocks, which last as long as it does
  private final String forms;
  private final List<JavaRDD<String>> results = new ArrayList<>();
  private List<Block> blocks;
  private boolean isClosed;
  private int shardsId;

  /**
   * Prepares the hand-off of a frame's rows.
   *
   * @param arrowSchema the Arrow schema of the blocks, serialized and in Base64
   * @param forms a letter for each column: d for strings as a dictionary, q for decimals as doubles, and otherwise p
   */
  public HandOff(Dataset<Row> frame, String arrowSchema, String forms) {
    this.forms = forms;
    this.frame = frame;
    context = frame.sparkSession().sparkContext();
    byte[] message = Base64.getDecoder().decode(arrowSchema);
    this.arrowSchema = context.broadcast(message, ClassTag$.MODULE$.apply(byte[].class));
  }

  /**
   * Computes and stores the rows.
   *
   * <p>The job runs as a query of the frame's session, with its settings, and completes the frame's Observations.
   */
  public void write() {
    QueryExecution query = frame.queryExecution();
    blocks = SQLExecution.withNewExecutionId(query, Option.apply("fit"), new AbstractFunction0<List<Block>>() {
      @Override
      public List<Block> apply() {
        return writeBlocks(query);
      }
    });
  }

  /** Returns a frame with one partition for each worker, which lists that worker's blocks. */
  public Dataset<Row> divide(int workers, int workersEach) {
    List<Object> tasks = new ArrayList<>();
    for (Assignment assignment : Assignment.divide(blocks, workers, workersEach)) {
      String lines = toLines(assignment.blocks);
      tasks.add(new Tuple2<>(lines, Scala.toSeq(context.isLocal() ? Collections.emptyList() : assignment.locations)));
    }
    RDD<?> placed = (RDD<?>) Scala.call(context, "makeRDD", Scala.toSeq(tasks), ClassTag$.MODULE$.apply(String.class));
    return toFrame(placed.toJavaRDD().flatMap(lines -> BlockServer.start((String) lines)));
  }

  /**
   * Returns the input of a gathering, in which every partition lists all blocks, since any task may become a worker.
   *
   * <p>The arguments are those of `Sizing` in `gathering/demand.py`. They are applied here because a Connect client
   * has only one call. The metadata of the column `size` give the number of tasks and the bytes of all blocks.
   */
  public Dataset<Row> offer(int slots, int fewest, int most, long bytesEach) {
    long bytes = blocks.stream().mapToLong(block -> block.bytes).sum();
    long holders = blocks.stream().map(block -> block.executor).distinct().count();
    int tasks = slots * (int) Math.max(Math.max(fewest, holders), Math.min(most, (bytes + bytesEach - 1) / bytesEach));
    String lines = toLines(blocks);
    JavaRDD<Integer> partitions = new JavaSparkContext(context).parallelize(Collections.nCopies(tasks, 0), tasks);
    return toFrame(partitions.flatMap(ignored -> BlockServer.start(lines)))
        .withMetadata("size", new MetadataBuilder().putLong("tasks", tasks).putLong("bytes", bytes).build());
  }

  private static String toLines(List<Block> blocks) {
    return blocks.stream().map(Block::toString).collect(Collectors.joining("\n"));
  }

  private Dataset<Row> toFrame(JavaRDD<Row> shards) {
    shardsId = shards.id();
    return frame.sparkSession().createDataFrame(shards, BlockServer.SCHEMA);
  }

  /** Runs the job, and runs it again for the partitions whose executor was lost after they had been written. */
  private List<Block> writeBlocks(QueryExecution query) {
    Supplier<JavaRDD<String>> writers = planWriters(query, frame.schema(), forms, arrowSchema);
    Map<Integer, List<Block>> byPartition = new HashMap<>();
    JavaRDD<String> writer = writers.get();
    int[] all = IntStream.range(0, writer.getNumPartitions()).toArray();
    // Rows may change partitions when such a plan is computed again, so old and new partitions must not be mixed.
    boolean mayChange = !query.analyzed().deterministic()
        || writer.rdd().outputDeterministicLevel().equals(DeterministicLevel.INDETERMINATE());
    int[] missing = all;
    for (int job = 0; job < MAX_JOBS && missing.length > 0; job++) {
      List<String>[] written = keep(job == 0 ? writer : writers.get()).collectPartitions(missing);
      for (int index = 0; index < missing.length; index++) {
        byPartition.put(missing[index], written[index].stream().map(Block::parse).collect(Collectors.toList()));
      }
      int[] lost = findLost(all, byPartition);
      missing = mayChange && lost.length > 0 ? all : lost;
    }
    return Arrays.stream(all).boxed().flatMap(index -> byPartition.get(index).stream()).collect(Collectors.toList());
  }

  /** This is static so that the tasks' functions hold nothing but its arguments. */
  private static Supplier<JavaRDD<String>> planWriters(
      QueryExecution query, StructType schema, String forms, Broadcast<byte[]> arrowSchema) {
    ColumnarPlan columnar = ColumnarPlan.find(query.executedPlan());
    if (columnar == null) {
      return Tasks.plan(
          query.executedPlan(), query.toRdd(), rows -> new BlockWriter(schema, forms, arrowSchema).writeRows(rows));
    }
    int[] ordinals = columnar.ordinals;
    return Tasks.plan(
        columnar.source,
        columnar.source.executeColumnar(),
        batches -> new BlockWriter(schema, forms, arrowSchema).writeVectors(batches, ordinals));
  }

  private static int[] findLost(int[] partitions, Map<Integer, List<Block>> byPartition) {
    BlockStore store = new BlockStore();
    Map<String, Boolean> isAlive = new HashMap<>();
    Predicate<Block> isLost = block -> !isAlive.computeIfAbsent(block.executor, store::isAlive);
    return Arrays.stream(partitions).filter(index -> byPartition.get(index).stream().anyMatch(isLost)).toArray();
  }

  /** Caches each task's short result, since dynamic allocation removes an idle executor unless it has cached data. */
  private synchronized JavaRDD<String> keep(JavaRDD<String> writer) {
    if (isClosed) throw new IllegalStateException("The fit has been cancelled.");
    if (!context.isLocal()) results.add(writer.setName("spark-gbdt hand-off").persist(StorageLevel.MEMORY_AND_DISK()));
    return writer;
  }

  /** Returns the id of the RDD behind the frame that `divide` or `offer` returned. */
  int getShardsId() {
    return shardsId;
  }

  /** Has every executor delete its blocks. This does not wait, since a frozen executor would never answer. */
  @Override
  public synchronized void close() {
    if (isClosed || context.isStopped()) return;
    isClosed = true;
    context.env().blockManager().master().removeBroadcast(arrowSchema.id(), true, false);
    for (JavaRDD<String> result : results) result.unpersist(false);
  }
}
