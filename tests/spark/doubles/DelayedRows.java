import java.util.ArrayList;
import java.util.List;
import org.apache.hadoop.hive.ql.metadata.HiveException;
import org.apache.hadoop.hive.ql.udf.generic.GenericUDTF;
import org.apache.hadoop.hive.serde2.objectinspector.ObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.ObjectInspectorFactory;
import org.apache.hadoop.hive.serde2.objectinspector.StructObjectInspector;

/** A Hive table function that gives its rows in groups, and the last group when the task ends. */
public class DelayedRows extends GenericUDTF {
  private final List<Object[]> held = new ArrayList<>();

  @Override
  @SuppressWarnings("deprecation") // Spark calls this one
  public StructObjectInspector initialize(ObjectInspector[] arguments) {
    return ObjectInspectorFactory.getStandardStructObjectInspector(List.of("id"), List.of(arguments));
  }

  @Override
  public void process(Object[] row) throws HiveException {
    if (held.size() == 100) close();
    held.add(row.clone());
  }

  @Override
  public void close() throws HiveException {
    for (Object[] row : held) forward(row);
    held.clear();
  }
}
