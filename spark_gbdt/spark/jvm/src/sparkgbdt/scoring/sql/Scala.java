package sparkgbdt.scoring.sql;

import java.lang.reflect.Method;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.UnaryOperator;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.codegen.Block;
import org.apache.spark.sql.catalyst.expressions.codegen.CodeBlock;
import org.apache.spark.sql.catalyst.expressions.codegen.CodegenContext;
import org.apache.spark.sql.catalyst.expressions.codegen.Inline;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import scala.collection.immutable.$colon$colon;
import scala.collection.immutable.Nil$;
import scala.runtime.AbstractFunction1;

/**
 * Lets one jar link on Scala 2.12 and 2.13. Spark's methods take a `Seq`, which is another class in each. A Scala list
 * is both, so such methods are called by reflection with a list.
 */
final class Scala {
  private static final String SPLIT = "splitExpressionsWithCurrentInputs";

  /** An expression's abstract methods as each Scala declares them. A class that implements this gets both forms. */
  interface Node {
    scala.collection.Seq<Expression> children();

    TreeNode<?> withNewChildrenInternal(scala.collection.IndexedSeq<Expression> children);

    TreeNode<?> withNewChildrenInternal(scala.collection.immutable.IndexedSeq<Expression> children);
  }

  private Scala() {}

  @SuppressWarnings("unchecked")
  static <T> scala.collection.immutable.List<T> toList(List<T> items) {
    scala.collection.immutable.List<T> list = (scala.collection.immutable.List<T>) (Object) Nil$.MODULE$;
    for (int i = items.size() - 1; i >= 0; i--) list = new $colon$colon<>(items.get(i), list);
    return list;
  }

  @SuppressWarnings("unchecked")
  static List<Expression> toExpressions(Object sequence) {
    List<Expression> items = new ArrayList<>();
    scala.collection.Iterator<Expression> each = ((scala.collection.Iterable<Expression>) sequence).iterator();
    while (each.hasNext()) items.add(each.next());
    return items;
  }

  static AbstractFunction1<String, String> toFunction(UnaryOperator<String> function) {
    return new AbstractFunction1<String, String>() {
      @Override
      public String apply(String argument) {
        return function.apply(argument);
      }
    };
  }

  static Block toBlock(String code) {
    Object parts = toList(Arrays.asList("", "")), inputs = toList(Arrays.asList(new Inline(code)));
    try {
      return (Block) CodeBlock.class.getConstructors()[0].newInstance(parts, inputs);
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException(error);
    }
  }

  /** Joins statements, which Spark moves into several methods if they are too many for one. */
  static String split(CodegenContext context, List<String> statements) {
    try {
      for (Method method : CodegenContext.class.getMethods()) {
        if (!method.getName().equals(SPLIT)) continue;
        Object[] arguments = new Object[method.getParameterCount()];
        arguments[0] = toList(statements);
        for (int i = 1; i < arguments.length; i++) {
          arguments[i] = CodegenContext.class.getMethod(SPLIT + "$default$" + (i + 1)).invoke(context);
        }
        return (String) method.invoke(context, arguments);
      }
      throw new NoSuchMethodException(SPLIT);
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException(error);
    }
  }
}
