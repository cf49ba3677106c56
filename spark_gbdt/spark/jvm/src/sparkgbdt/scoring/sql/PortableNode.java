package sparkgbdt.scoring.sql;

import org.apache.spark.sql.catalyst.trees.TreeNode;

/**
 * A tree node's abstract methods as Spark declares them for Scala 2.12 and for 2.13, whose `Seq` are different
 * classes. For a class that implements this, javac writes both forms, so that one jar links with either.
 */
public interface PortableNode<T> {
  scala.collection.Seq<T> children();

  TreeNode<?> withNewChildrenInternal(scala.collection.IndexedSeq<T> children);

  TreeNode<?> withNewChildrenInternal(scala.collection.immutable.IndexedSeq<T> children);
}
