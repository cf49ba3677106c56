package sparkgbdt.scoring.batch;

import org.apache.spark.rdd.InputFileBlockHolder;
import org.apache.spark.unsafe.types.UTF8String;
import sparkgbdt.scoring.model.Batch;

/**
 * Keeps `input_file_name()` right for rows that were read ahead. Spark takes it from a variable of the task, which a
 * scan sets on opening a file.
 */
final class InputFiles {
  private final Block[] byRow = new Block[Batch.ROWS];
  private Block latest = new Block(), shown = latest; // the scan's, and the variable's

  /** What the variable holds now. */
  private static final class Block {
    final UTF8String path = InputFileBlockHolder.getInputFilePath(); // a new object for each block
    final long start = InputFileBlockHolder.getStartOffset(), length = InputFileBlockHolder.getLength();
  }

  /** Gives the variable back to the scan. */
  void resume() {
    show(latest);
  }

  /** Records the block of the row that has just been read. */
  void note(int row) {
    pause();
    byRow[row] = latest;
  }

  /** Records the block that the scan has reached. */
  void pause() {
    if (InputFileBlockHolder.getInputFilePath() != latest.path) shown = latest = new Block();
  }

  void show(int row) {
    show(byRow[row]);
  }

  private void show(Block block) {
    if (block == shown) return;
    shown = block;
    if (block.path.numBytes() == 0) InputFileBlockHolder.unset();
    else InputFileBlockHolder.set(block.path.toString(), block.start, block.length);
  }
}
