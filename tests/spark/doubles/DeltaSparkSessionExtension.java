package io.delta.sql;

import org.apache.spark.sql.SparkSessionExtensions;
import org.apache.spark.sql.catalyst.optimizer.ConstantFolding$;
import org.apache.spark.sql.execution.ColumnarRule;
import org.apache.spark.sql.execution.datasources.FileSourceStrategy$;
import org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat;
import scala.Function1;
import scala.runtime.BoxedUnit;

/** Stands in for Delta's extension: its name, its kinds of hooks, and the setting that it turns on. */
public class DeltaSparkSessionExtension implements Function1<SparkSessionExtensions, BoxedUnit> {
  @Override
  public BoxedUnit apply(SparkSessionExtensions extensions) {
    extensions.injectParser((session, parser) -> parser);
    extensions.injectCheckRule(session -> {
      session.conf().set("spark.sql.parquet.fieldId.read.enabled", true);
      return plan -> BoxedUnit.UNIT;
    });
    extensions.injectOptimizerRule(session -> ConstantFolding$.MODULE$);
    extensions.injectPreCBORule(session -> ConstantFolding$.MODULE$);
    extensions.injectPlannerStrategy(session -> FileSourceStrategy$.MODULE$);
    return BoxedUnit.UNIT;
  }

  public static class WithALateRule extends DeltaSparkSessionExtension {
    @Override
    public BoxedUnit apply(SparkSessionExtensions extensions) {
      extensions.injectColumnar(session -> new ColumnarRule());
      return super.apply(extensions);
    }
  }

  public static class TableFormat extends ParquetFileFormat {}
}
