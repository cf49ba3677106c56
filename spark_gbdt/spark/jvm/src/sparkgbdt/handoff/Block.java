package sparkgbdt.handoff;

/**
 * Says where some rows of a stored block are. A block is an Arrow stream of one record batch.
 *
 * <p>It travels as a line of text, since Spark reads results and partitions without this jar's class loader.
 */
final class Block {
  final String executor;
  final String host;
  final int port; // of the executor's block manager
  final String name; // the block's name in the block manager, or else the path of its nameless file
  final long offset;
  final long bytes;
  final int firstRow;
  final int rows;

  Block(String executor, String host, int port, String name, long offset, long bytes, int firstRow, int rows) {
    this.executor = executor;
    this.host = host;
    this.port = port;
    this.name = name;
    this.offset = offset;
    this.bytes = bytes;
    this.firstRow = firstRow;
    this.rows = rows;
  }

  static Block parse(String line) {
    String[] words = line.split(" ");
    return new Block(
        words[0],
        words[1],
        Integer.parseInt(words[2]),
        words[3],
        Long.parseLong(words[4]),
        Long.parseLong(words[5]),
        Integer.parseInt(words[6]),
        Integer.parseInt(words[7]));
  }

  boolean isInNamelessFile() {
    return name.startsWith("/");
  }

  Block slice(int first, int count) {
    return new Block(executor, host, port, name, offset, bytes, firstRow + first, count);
  }

  @Override
  public String toString() {
    return executor + " " + host + " " + port + " " + name + " " + offset + " " + bytes + " " + firstRow + " " + rows;
  }
}
