package sparkgbdt.handoff;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.Deque;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** One worker's rows, and the executor on which it should run. */
final class Assignment {
  final List<String> locations = new ArrayList<>(); // in Spark's notation; empty if any executor will do
  final List<Block> blocks = new ArrayList<>();
  private long missingRows;

  /**
   * Gives every row to one worker, and every worker the same number, moving as few as possible between executors.
   *
   * <p>The executors with the most rows get workers first, and none gets more than `workersEach`. If Spark starts a
   * worker elsewhere, that worker fetches more.
   */
  static List<Assignment> divide(List<Block> blocks, int workers, int workersEach) {
    Map<String, Deque<Block>> byExecutor = new LinkedHashMap<>();
    for (Block block : blocks) byExecutor.computeIfAbsent(block.executor, executor -> new ArrayDeque<>()).add(block);
    List<Deque<Block>> holders = new ArrayList<>(byExecutor.values());
    holders.sort(Comparator.comparingLong(held -> -countRows(held)));

    long rows = countRows(blocks);
    int placed = (int) Math.min(workers, (long) holders.size() * workersEach);
    List<Assignment> assignments = new ArrayList<>();
    for (int rank = 0; rank < workers; rank++) {
      Assignment assignment = new Assignment();
      assignment.missingRows = rows / workers + (rank < rows % workers ? 1 : 0);
      if (rank < placed) {
        Block held = holders.get(rank % holders.size()).getFirst();
        assignment.locations.add("executor_" + held.host + "_" + held.executor);
      }
      assignments.add(assignment);
    }
    for (int rank = 0; rank < placed; rank++) assignments.get(rank).takeFrom(holders.get(rank % holders.size()));
    Deque<Block> left = new ArrayDeque<>();
    holders.forEach(left::addAll);
    for (Assignment assignment : assignments) assignment.takeFrom(left);
    return assignments;
  }

  private void takeFrom(Deque<Block> supply) {
    while (missingRows > 0 && !supply.isEmpty()) {
      Block block = supply.removeFirst();
      int rows = (int) Math.min(missingRows, block.rows);
      blocks.add(block.slice(0, rows));
      missingRows -= rows;
      if (rows < block.rows) supply.addFirst(block.slice(rows, block.rows - rows));
    }
  }

  private static long countRows(Iterable<Block> blocks) {
    long rows = 0;
    for (Block block : blocks) rows += block.rows;
    return rows;
  }
}
