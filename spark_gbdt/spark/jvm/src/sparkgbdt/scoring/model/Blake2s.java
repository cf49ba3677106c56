package sparkgbdt.scoring.model;

import java.util.Arrays;

/** Salted BLAKE2s (RFC 7693) with a digest of eight bytes. The twin of backends/cpu/scoring/blake2.py. */
final class Blake2s {
  private static final int BLOCK_BYTES = 64;
  private static final int[] IV = {
    0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19
  };
  /** For each round, the order in which it reads the sixteen words of a block, from the highest digit down. */
  private static final long[] WORD_ORDERS = {
    0x0123456789abcdefL, 0xea489fd61c02b753L, 0xb8c052fdae367194L, 0x7931dcbe265a40f8L, 0x905724afe1bc683dL,
    0x2c6a0b834d75fe19L, 0xc51fed4a0763928bL, 0xdb7ec13950f4862aL, 0x6fe9b308c2d714a5L, 0xa2847615fb9e3cd0L
  };

  private final int[] initial = IV.clone();

  Blake2s(byte[] salt) {
    initial[0] ^= 0x01010008; // the digest's length, no key, and sequential hashing
    for (int i = 0; i < salt.length; i++) initial[4 + i / 4] ^= (salt[i] & 0xFF) << 8 * i;
  }

  /** Hashes the eight little-endian bytes of an integer. */
  long hash(long value) {
    int[] state = initial.clone(), block = new int[16];
    block[0] = (int) value;
    block[1] = (int) (value >>> 32);
    return compress(state, block, 8, true);
  }

  long hash(byte[] message) {
    int[] state = initial.clone(), block = new int[16];
    for (int done = 0; ; done += BLOCK_BYTES) {
      int end = Math.min(done + BLOCK_BYTES, message.length);
      for (int i = done; i < end; i++) block[i - done >> 2] |= (message[i] & 0xFF) << 8 * i;
      long digest = compress(state, block, end, end == message.length);
      if (end == message.length) return digest;
      Arrays.fill(block, 0);
    }
  }

  /** Folds one block into the state, and returns the state's first eight bytes. */
  private static long compress(int[] state, int[] block, int bytesSoFar, boolean isLast) {
    int[] work = Arrays.copyOf(state, 16);
    System.arraycopy(IV, 0, work, 8, 8);
    work[12] ^= bytesSoFar;
    if (isLast) work[14] = ~work[14];
    for (long order : WORD_ORDERS) {
      mix(work, 0, 4, 8, 12, block, (int) (order >>> 56));
      mix(work, 1, 5, 9, 13, block, (int) (order >>> 48));
      mix(work, 2, 6, 10, 14, block, (int) (order >>> 40));
      mix(work, 3, 7, 11, 15, block, (int) (order >>> 32));
      mix(work, 0, 5, 10, 15, block, (int) (order >>> 24));
      mix(work, 1, 6, 11, 12, block, (int) (order >>> 16));
      mix(work, 2, 7, 8, 13, block, (int) (order >>> 8));
      mix(work, 3, 4, 9, 14, block, (int) order);
    }
    for (int i = 0; i < 8; i++) state[i] ^= work[i] ^ work[i + 8];
    return state[0] & 0xFFFFFFFFL | (long) state[1] << 32;
  }

  /** Mixes four working words with the two words of the block that the last two digits of `words` name. */
  private static void mix(int[] work, int first, int second, int third, int fourth, int[] block, int words) {
    int a = work[first] + work[second] + block[words >> 4 & 15];
    int d = Integer.rotateRight(work[fourth] ^ a, 16);
    int c = work[third] + d;
    int b = Integer.rotateRight(work[second] ^ c, 12);
    work[first] = a += b + block[words & 15];
    work[fourth] = d = Integer.rotateRight(d ^ a, 8);
    work[third] = c += d;
    work[second] = Integer.rotateRight(b ^ c, 7);
  }
}
