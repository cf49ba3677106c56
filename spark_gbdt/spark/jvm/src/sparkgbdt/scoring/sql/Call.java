package sparkgbdt.scoring.sql;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.function.Function;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.catalyst.expressions.SpecificInternalRow;
import org.apache.spark.sql.catalyst.expressions.codegen.Block;
import org.apache.spark.sql.catalyst.expressions.codegen.CodeBlock$;
import org.apache.spark.sql.catalyst.expressions.codegen.CodeGenerator;
import org.apache.spark.sql.catalyst.expressions.codegen.CodegenContext;
import org.apache.spark.sql.catalyst.expressions.codegen.ExprCode;
import org.apache.spark.sql.catalyst.expressions.codegen.FalseLiteral$;
import org.apache.spark.sql.catalyst.expressions.codegen.Inline;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;
import scala.Function1;
import sparkgbdt.Scala;

/**
 * The Catalyst expression that applies a `RowFunction` to its children, inside Spark's generated code.
 *
 * <p>That code names no class of this jar. Spark compiles and caches it under class loaders that may lack the jar, or
 * have another copy of it.
 */
public final class Call extends Expression implements PortableNode<Expression>, Serializable {
  private static final long serialVersionUID = 1L;

  public final RowFunction function;
  private final scala.collection.immutable.List<Expression> arguments;

  public Call(RowFunction function, scala.collection.immutable.List<Expression> arguments) {
    this.function = function;
    this.arguments = arguments;
  }

  /** Returns the call that gives the margins of the same model and arguments. */
  public Call margins() {
    return new Call(function.with(function.margins, new Output()), arguments);
  }

  /** Returns this call's result, given an expression for its margins. */
  public Expression fromMargins(Expression margins) {
    if (function.output.kind == Output.Kind.MARGINS) return margins;
    return new Call(function.with(null, function.output), Scala.toSeq(Collections.singletonList(margins)));
  }

  /** Returns the type of the row that holds these arguments. */
  static StructType typesOf(List<Expression> arguments) {
    StructField[] fields = new StructField[arguments.size()];
    Arrays.setAll(fields, at -> DataTypes.createStructField("_" + at, arguments.get(at).dataType(), true));
    return new StructType(fields);
  }

  @Override
  public Object eval(InternalRow input) {
    Object[] values = Scala.toList(arguments, Expression.class).stream().map(child -> child.eval(input)).toArray();
    return function.apply(new GenericInternalRow(values));
  }

  /** Writes the children's values into one reused row, without boxing them, and passes that to the function. */
  @Override
  public ExprCode doGenCode(CodegenContext context, ExprCode result) {
    List<Expression> children = Scala.toList(arguments, Expression.class);
    String schema = context.addReferenceObj("schema", typesOf(children), StructType.class.getName());
    String rowClass = SpecificInternalRow.class.getName();
    Function1<String, String> initialize = Scala.function(name -> name + " = new " + rowClass + "(" + schema + ");");
    String row = context.addMutableState(rowClass, "arguments", initialize, true, true);

    List<String> writes = new ArrayList<>();
    for (int at = 0; at < children.size(); at++) {
      ExprCode child = children.get(at).genCode(context);
      DataType type = children.get(at).dataType();
      String setter = CodeGenerator.isPrimitiveType(type) ? "set" + CodeGenerator.primitiveTypeName(type) : "update";
      writes.add(child.code() + "\nif (" + child.isNull() + ") " + row + ".setNullAt(" + at + ");"
          + "\nelse " + row + "." + setter + "(" + at + ", " + child.value() + ");\n");
    }
    String callee = context.addReferenceObj("function", function, Function.class.getName());
    String call = CodeGenerator.javaType(dataType()) + " " + result.value() + " = ("
        + CodeGenerator.boxedType(dataType()) + ") " + callee + ".apply(" + row + ");";
    String code = Scala.call(context, "splitExpressionsWithCurrentInputs", Scala.toSeq(writes)) + "\n" + call;
    Object parts = Scala.toSeq(Arrays.asList("", "")), inputs = Scala.toSeq(Arrays.asList(new Inline(code)));
    Block block = (Block) Scala.call(CodeBlock$.MODULE$, "apply", parts, inputs);
    return new ExprCode(block, FalseLiteral$.MODULE$, result.value());
  }

  @Override
  public DataType dataType() {
    return function.resultType;
  }

  @Override
  public boolean nullable() {
    return false;
  }

  /** Releases of Spark that have this method then do not copy the expression into a filter. */
  public boolean expensive() {
    return true;
  }

  @Override
  public String prettyName() {
    return function.name;
  }

  @Override
  @SuppressWarnings("unchecked")
  public scala.collection.Iterator<Object> stringArgs() {
    return ((scala.collection.Iterable<Object>) (Object) arguments).iterator();
  }

  // The rest is what Scala generates for a case class.

  @Override
  public scala.collection.immutable.Seq<Expression> children() {
    return arguments;
  }

  @Override
  public Expression withNewChildrenInternal(scala.collection.IndexedSeq<Expression> children) {
    return new Call(function, Scala.toSeq(Scala.toList(children, Expression.class)));
  }

  @Override
  public Expression withNewChildrenInternal(scala.collection.immutable.IndexedSeq<Expression> children) {
    return new Call(function, Scala.toSeq(Scala.toList(children, Expression.class)));
  }

  @Override
  public int productArity() {
    return 2;
  }

  @Override
  public Object productElement(int index) {
    return index == 0 ? function : arguments;
  }

  @Override
  public boolean canEqual(Object other) {
    return other instanceof Call;
  }

  @Override
  public boolean equals(Object other) {
    return canEqual(other) && ((Call) other).function.equals(function) && ((Call) other).arguments.equals(arguments);
  }

  @Override
  public int hashCode() {
    return 31 * function.hashCode() + arguments.hashCode();
  }
}
