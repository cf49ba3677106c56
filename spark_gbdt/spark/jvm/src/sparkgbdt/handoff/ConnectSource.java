package sparkgbdt.handoff;

import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.function.ToIntFunction;
import org.apache.spark.SparkContext;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerJobEnd;
import org.apache.spark.scheduler.SparkListenerJobStart;
import org.apache.spark.scheduler.StageInfo;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SQLContext;
import org.apache.spark.sql.SaveMode;
import org.apache.spark.sql.sources.BaseRelation;
import org.apache.spark.sql.sources.CreatableRelationProvider;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.storage.RDDInfo;
import scala.collection.immutable.Map;
import sparkgbdt.Scala;

/**
 * Runs a hand-off for a Connect client, which reaches Java only as the format of a write.
 *
 * <p>The list of the workers' blocks becomes a temporary view. A client may vanish at any time, so the server itself
 * deletes the blocks: when the job that reads the view ends, or if none starts in time.
 */
public final class ConnectSource implements CreatableRelationProvider {
  @Override
  public BaseRelation createRelation(
      SQLContext session, SaveMode mode, Map<String, String> options, Dataset<Row> frame) {
    HandOff handOff = new HandOff(frame, options.apply("arrowSchema"), options.apply("forms"));
    try {
      handOff.write();
      listBlocks(handOff, options).createOrReplaceTempView(options.apply("view"));
      closeAfterUse(handOff, frame.sparkSession().sparkContext(), Long.parseLong(options.apply("startSeconds")));
    } catch (Throwable error) {
      handOff.close();
      throw error;
    }
    return new BaseRelation() {
      @Override
      public SQLContext sqlContext() {
        return session;
      }

      @Override
      public StructType schema() {
        return BlockServer.SCHEMA;
      }
    };
  }

  private static Dataset<Row> listBlocks(HandOff handOff, Map<String, String> options) {
    ToIntFunction<String> number = name -> Integer.parseInt(options.apply(name));
    if (!options.contains("slots")) {
      return handOff.divide(number.applyAsInt("workers"), number.applyAsInt("workersEach"));
    }
    long bytesEach = Long.parseLong(options.apply("bytesEach"));
    return handOff.offer(number.applyAsInt("slots"), number.applyAsInt("fewest"), number.applyAsInt("most"), bytesEach);
  }

  private static void closeAfterUse(HandOff handOff, SparkContext context, long startSeconds) {
    JobWatcher watcher = new JobWatcher(handOff.getShardsId());
    context.addSparkListener(watcher);
    Threads.start(() -> {
      try {
        if (watcher.started.await(startSeconds, TimeUnit.SECONDS)) watcher.ended.await();
      } finally {
        handOff.close();
        context.removeSparkListener(watcher);
      }
    });
  }

  /** Notes the start and the end of the job that reads an RDD. */
  private static final class JobWatcher extends SparkListener {
    final CountDownLatch started = new CountDownLatch(1);
    final CountDownLatch ended = new CountDownLatch(1);
    private final int rddId;
    private int jobId = -1;

    JobWatcher(int rddId) {
      this.rddId = rddId;
    }

    @Override
    public void onJobStart(SparkListenerJobStart event) {
      for (StageInfo stage : Scala.listOf(event, "stageInfos", StageInfo.class)) {
        if (Scala.listOf(stage, "rddInfos", RDDInfo.class).stream().anyMatch(rdd -> rdd.id() == rddId)) {
          jobId = event.jobId();
          started.countDown();
        }
      }
    }

    @Override
    public void onJobEnd(SparkListenerJobEnd event) {
      if (event.jobId() == jobId) ended.countDown();
    }
  }
}
