package sparkgbdt.scoring.sql;

import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.trees.TreeNode;

/**
 * An expression's abstract methods as Spark declares them for Scala 2.12 and for 2.13, whose `Seq` are different
 * classes. For a class that implements this, javac writes both forms, so that one jar links with either.
 */
interface PortableNode {
  scala.collection.Seq<Expression> children();

  TreeNode<?> withNewChildrenInternal(scala.collection.IndexedSeq<Expression> children);

  TreeNode<?> withNewChildrenInternal(scala.collection.immutable.IndexedSeq<Expression> children);
}
