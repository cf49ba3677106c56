package sparkgbdt.handoff.plan;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.function.Supplier;
import org.apache.spark.Partition;
import org.apache.spark.SparkContext;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.function.FlatMapFunction;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.datasources.FilePartition;
import org.apache.spark.sql.execution.datasources.PartitionedFile;
import org.slf4j.LoggerFactory;
import scala.Tuple2;
import scala.reflect.ClassTag;
import scala.reflect.ClassTag$;
import sparkgbdt.Scala;

/** Plans the tasks of a query's last stage: Spark's own, or tasks that share the same files more evenly. */
public final class Tasks {
  private static final ClassTag<Partition> PARTITION = ClassTag$.MODULE$.apply(Partition.class);

  private Tasks() {}

  /** Returns a maker of RDDs in which each task gives its part of `rdd` to `work`. `plan` has produced `rdd`. */
  public static <T> Supplier<JavaRDD<String>> plan(
      SparkPlan plan, RDD<T> rdd, FlatMapFunction<Iterator<T>, String> work) {
    try {
      List<FilePartition> partitions = FileScan.findPartitions(plan, rdd);
      if (!partitions.isEmpty()) return planScan(plan, rdd, partitions, work);
    } catch (LinkageError error) { // vendors change these classes, and the rest of the hand-off does not need them
      LoggerFactory.getLogger(Tasks.class).warn("The fit keeps this Spark's division of the files: {}", "" + error);
    }
    return () -> rdd.toJavaRDD().mapPartitions(work);
  }

  private static <T> Supplier<JavaRDD<String>> planScan(
      SparkPlan plan, RDD<T> rdd, List<FilePartition> partitions, FlatMapFunction<Iterator<T>, String> work) {
    SparkContext context = rdd.context();
    int slots = context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile());
    List<Object> placed = new ArrayList<>();
    for (FilePartition partition : new FilePacking(slots, plan.conf().filesOpenCostInBytes()).improve(partitions)) {
      placed.add(new Tuple2<>(serialize(partition), Scala.toSeq(Arrays.asList(partition.preferredLocations()))));
    }
    FilePartition empty = new FilePartition(0, new PartitionedFile[0]);
    FlatMapFunction<Iterator<T>, String> task =
        plan.supportsColumnar() ? work : rows -> work.call(HeadStart.of(rows, () -> compute(rdd, empty)));
    if (placed.isEmpty()) return () -> rdd.toJavaRDD().mapPartitions(task);
    RDD<?> packed = (RDD<?>) Scala.call(context, "makeRDD", Scala.toSeq(placed), ClassTag$.MODULE$.apply(byte[].class));
    return () -> packed.toJavaRDD().flatMap(bytes -> task.call(compute(rdd, deserialize((byte[]) bytes))));
  }

  /** Serializes as for a task of Spark's own. An RDD's items would go to Kryo, which may refuse unknown classes. */
  private static byte[] serialize(Partition partition) {
    ByteBuffer buffer = SparkEnv.get().closureSerializer().newInstance().serialize(partition, PARTITION);
    byte[] bytes = new byte[buffer.remaining()];
    buffer.get(bytes);
    return bytes;
  }

  private static Partition deserialize(byte[] bytes) {
    return SparkEnv.get().closureSerializer().newInstance().deserialize(ByteBuffer.wrap(bytes), PARTITION);
  }

  private static <T> Iterator<T> compute(RDD<T> rdd, Partition partition) {
    scala.collection.Iterator<T> items = rdd.iterator(partition, TaskContext.get());
    return new Iterator<T>() {
      @Override
      public boolean hasNext() {
        return items.hasNext();
      }

      @Override
      public T next() {
        return items.next();
      }
    };
  }
}
