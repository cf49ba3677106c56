package sparkgbdt.scoring.sql;

import java.io.IOException;
import java.io.ObjectInputStream;
import java.io.Serializable;
import java.util.Iterator;
import java.util.Map;
import java.util.WeakHashMap;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Supplier;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.internal.SQLConf;
import org.apache.spark.sql.types.StructType;
import sparkgbdt.scoring.Decoder;
import sparkgbdt.scoring.batch.BatchScorer;
import sparkgbdt.scoring.batch.RowLayout;
import sparkgbdt.scoring.batch.ScoredRows;
import sparkgbdt.scoring.input.ColumnReader;
import sparkgbdt.scoring.input.MadeUpRows;
import sparkgbdt.scoring.input.OffsetReader;
import sparkgbdt.scoring.input.RowReader;
import sparkgbdt.scoring.model.Model;
import sparkgbdt.scoring.model.Row;
import sparkgbdt.scoring.slices.KernelChoice;
import sparkgbdt.scoring.slices.Kernels;

/** Computes the margins of rows that hold a model's columns, and then any offset. It ignores what follows. */
public final class Margins implements Serializable {
  private static final long serialVersionUID = 1L;
  private static final String KERNELS = "spark.gbdt.testing.kernels"; // "scalar" or "vector"

  /**
   * Each model that this JVM has decoded, for as long as Spark keeps its broadcast. Bytes are broadcast and not a
   * `Model`, since the sessions of one executor may each have their own copy of that class.
   */
  private static final Map<byte[], AtomicReference<Model>> DECODED = new WeakHashMap<>();

  public final StructType types; // of the arguments that it reads
  final RowLayout layout; // of the rows that `score` gives, or null if it serves `compute`
  private final Broadcast<byte[]> message;
  private final ColumnReader[] readers;
  private final OffsetReader offset; // or null
  private transient State state;

  /** Each task has its own `Margins`, but threads of the driver share one when they score a small local table. */
  private static final class State {
    final Thread owner = Thread.currentThread();
    final Row row;
    final RowReader reader;

    State(Model model, ColumnReader[] readers) {
      row = new Row(model);
      reader = new RowReader(readers, model);
    }
  }

  Margins(Broadcast<byte[]> message, StructType types, ColumnReader[] readers, OffsetReader offset) {
    this(message, types, readers, offset, null);
  }

  private Margins(
      Broadcast<byte[]> message, StructType types, ColumnReader[] readers, OffsetReader offset, RowLayout layout) {
    this.layout = layout;
    this.message = message;
    this.types = types;
    this.readers = readers;
    this.offset = offset;
  }

  double[] compute(InternalRow arguments) {
    State own = state;
    if (own == null || own.owner != Thread.currentThread()) own = open();
    own.reader.read(arguments, own.row);
    return own.row.margins(offset == null ? Double.NaN : offset.read(arguments, readers.length));
  }

  public boolean hasOffset() {
    return offset != null;
  }

  public Margins forBatches(RowLayout scored) {
    return new Margins(message, types, readers, offset, scored);
  }

  /** Returns a task's rows in the layout. */
  public Iterator<InternalRow> score(Iterator<InternalRow> rows) {
    return new ScoredRows(rows, layout, () -> {
      warmUp().await();
      return new BatchScorer(decode(), readers, offset, chooseKernels());
    });
  }

  private static Supplier<Kernels> chooseKernels() {
    String setting = SQLConf.get().getConfString(KERNELS, "");
    if (setting.isEmpty()) return KernelChoice::fastest;
    Kernels fixed = setting.equals("vector") ? KernelChoice.vector() : KernelChoice.SCALAR;
    return () -> fixed;
  }

  /** Returns one without state, as a new task has. */
  Margins copy() {
    return new Margins(message, types, readers, offset);
  }

  InternalRow[] makeUpRows(int count) {
    return MadeUpRows.make(types, readers, decode(), count);
  }

  private WarmUp warmUp() {
    return layout == null ? WarmUp.OF_ROWS : WarmUp.OF_BATCHES;
  }

  private State open() {
    warmUp().await();
    return state = new State(decode(), readers);
  }

  /** An executor gets here as a task begins, before it compiles its code and opens its input. */
  private void readObject(ObjectInputStream input) throws IOException, ClassNotFoundException {
    input.defaultReadObject();
    warmUp().start(this);
  }

  Model decode() {
    byte[] bytes = message.value();
    AtomicReference<Model> decoded;
    synchronized (DECODED) {
      decoded = DECODED.computeIfAbsent(bytes, absent -> new AtomicReference<>());
    }
    synchronized (decoded) {
      if (decoded.get() == null) decoded.set(new Model(new Decoder(bytes)));
      return decoded.get();
    }
  }
}
