package sparkgbdt.scoring.plan;

import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.SortOrder;
import org.apache.spark.sql.execution.SparkPlan;
import sparkgbdt.scoring.sql.PortableNode;

/** The further methods of a physical plan whose types differ in Scala 2.12. */
interface PortablePlan extends PortableNode<SparkPlan> {
  scala.collection.Seq<Attribute> output();

  scala.collection.Seq<SortOrder> outputOrdering();
}
