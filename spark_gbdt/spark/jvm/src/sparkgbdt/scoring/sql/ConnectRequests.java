package sparkgbdt.scoring.sql;

import java.util.Collections;
import java.util.Map;
import java.util.Set;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.connector.catalog.SupportsRead;
import org.apache.spark.sql.connector.catalog.Table;
import org.apache.spark.sql.connector.catalog.TableCapability;
import org.apache.spark.sql.connector.catalog.TableProvider;
import org.apache.spark.sql.connector.expressions.Transform;
import org.apache.spark.sql.connector.read.ScanBuilder;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.util.CaseInsensitiveStringMap;

/**
 * Passes a Connect client's requests to the `Registry`. A client cannot call the JVM, but it can ask for the schema
 * of a data source. The options are the request, and the name of the one column is the answer. No query runs, so the
 * model appears in no plan and no event log.
 */
public final class ConnectRequests implements TableProvider {
  @Override
  public StructType inferSchema(CaseInsensitiveStringMap options) {
    return new StructType().add(Registry.serve(SparkSession.active(), options), DataTypes.BooleanType);
  }

  @Override
  public Table getTable(StructType answer, Transform[] partitioning, Map<String, String> options) {
    return new SupportsRead() {
      @Override
      public String name() {
        return "spark-gbdt";
      }

      @Override
      @SuppressWarnings("deprecation") // but abstract before Spark 4.1
      public StructType schema() {
        return answer;
      }

      @Override
      public Set<TableCapability> capabilities() {
        return Collections.singleton(TableCapability.BATCH_READ);
      }

      @Override
      public ScanBuilder newScanBuilder(CaseInsensitiveStringMap scanOptions) {
        throw new UnsupportedOperationException("This source has a schema but no rows.");
      }
    };
  }
}
