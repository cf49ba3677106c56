package sparkgbdt.handoff.plan;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Comparator;
import java.util.List;
import java.util.PriorityQueue;
import java.util.stream.Collectors;
import org.apache.spark.sql.execution.datasources.FilePartition;
import org.apache.spark.sql.execution.datasources.PartitionedFile;

/**
 * Divides files among tasks so that all task slots finish at about the same time.
 *
 * <p>Spark aims at one task for each slot, but closes a task whenever the next file does not fit. So it often gets a
 * few tasks more, and most slots are idle while those run.
 */
final class FilePacking {
  private static final double MIN_GAIN = 0.05;

  private final int slots;
  private final long openBytes;

  /** `openBytes` is the cost of opening a file, as a number of bytes that could be read in that time. */
  FilePacking(int slots, long openBytes) {
    this.slots = slots;
    this.openBytes = openBytes;
  }

  /** Returns partitions of the same files that should end sooner, the largest first, or none if it finds no such. */
  List<FilePartition> improve(List<FilePartition> given) {
    if (slots < 2 || given.size() <= slots) return Collections.emptyList();
    List<Load> before = given.stream().map(Load::new).collect(Collectors.toList());
    List<Load> after = pack(given, (given.size() + slots - 1) / slots * slots);
    List<FilePartition> partitions = new ArrayList<>();
    if (estimateEnd(after) <= (1 - MIN_GAIN) * estimateEnd(before)) {
      for (Load load : after) {
        partitions.add(new FilePartition(partitions.size(), load.files.toArray(new PartitionedFile[0])));
      }
    }
    return partitions;
  }

  /** Gives each file, from the largest down, to the task that has least so far. */
  private List<Load> pack(List<FilePartition> given, int tasks) {
    PriorityQueue<Load> loads = new PriorityQueue<>(Comparator.comparingLong(load -> load.bytes));
    given.stream()
        .flatMap(partition -> Arrays.stream(partition.files()))
        .sorted(Comparator.comparingLong(file -> -file.length()))
        .forEachOrdered(file -> loads.add((loads.size() < tasks ? new Load() : loads.remove()).add(file)));
    return loads.stream().sorted(Comparator.comparingLong(load -> -load.bytes)).collect(Collectors.toList());
  }

  /** Returns the bytes that the busiest slot reads, if each task in turn goes to the first slot that is free. */
  private long estimateEnd(List<Load> tasks) {
    PriorityQueue<Long> ends = new PriorityQueue<>(Collections.nCopies(slots, 0L));
    for (Load task : tasks) ends.add(ends.remove() + task.bytes);
    return Collections.max(ends);
  }

  /** The files of one task. */
  private final class Load {
    final List<PartitionedFile> files = new ArrayList<>();
    long bytes;

    Load() {}

    Load(FilePartition partition) {
      for (PartitionedFile file : partition.files()) add(file);
    }

    Load add(PartitionedFile file) {
      files.add(file);
      bytes += file.length() + openBytes;
      return this;
    }
  }
}
