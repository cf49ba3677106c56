package sparkgbdt.scoring.plan;

import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.execution.SparkPlan;

/** A strategy's abstract method as Spark declares it for Scala 2.12. See `PortableNode`. */
interface PortableStrategy {
  scala.collection.Seq<SparkPlan> apply(LogicalPlan plan);
}
