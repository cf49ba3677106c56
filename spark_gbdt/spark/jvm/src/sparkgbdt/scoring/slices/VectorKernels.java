package sparkgbdt.scoring.slices;

import java.util.Arrays;
import jdk.incubator.vector.LongVector;
import jdk.incubator.vector.VectorSpecies;
import static jdk.incubator.vector.LongVector.fromArray;
import static jdk.incubator.vector.VectorOperators.AND;
import static jdk.incubator.vector.VectorOperators.LSHL;
import static jdk.incubator.vector.VectorOperators.LSHR;
import static jdk.incubator.vector.VectorOperators.OR;
import static jdk.incubator.vector.VectorOperators.XOR;

/**
 * The kernels for masks that fill a vector register. No method here takes or returns a vector: the JIT might not inline
 * it, and would then put every such vector on the heap.
 */
final class VectorKernels extends Kernels {
  private static final VectorSpecies<Long> MASK = LongVector.SPECIES_PREFERRED;
  private static final int WORDS = MASK.length();

  VectorKernels() {
    super(WORDS);
  }

  @Override
  void accumulate(long[] masks, int lowest, int highest) {
    LongVector union = fromArray(MASK, masks, highest * WORDS);
    for (int at = (highest - 1) * WORDS; at >= lowest * WORDS; at -= WORDS) {
      union = union.lanewise(OR, fromArray(MASK, masks, at));
      union.intoArray(masks, at);
    }
  }

  @Override
  void uniteTwo(int[] unions, long[] masks) {
    for (int at = 0; at < unions.length; at += 3) {
      fromArray(MASK, masks, unions[at + 1] * WORDS)
          .lanewise(OR, fromArray(MASK, masks, unions[at + 2] * WORDS))
          .intoArray(masks, unions[at] * WORDS);
    }
  }

  @Override
  void uniteFour(int[] unions, long[] masks) {
    for (int at = 0; at < unions.length; at += 5) {
      fromArray(MASK, masks, unions[at + 1] * WORDS)
          .lanewise(OR, fromArray(MASK, masks, unions[at + 2] * WORDS))
          .lanewise(OR, fromArray(MASK, masks, unions[at + 3] * WORDS))
          .lanewise(OR, fromArray(MASK, masks, unions[at + 4] * WORDS))
          .intoArray(masks, unions[at] * WORDS);
    }
  }

  @Override
  void uniteEight(int[] unions, long[] masks) {
    for (int at = 0; at < unions.length; at += 9) {
      fromArray(MASK, masks, unions[at + 1] * WORDS)
          .lanewise(OR, fromArray(MASK, masks, unions[at + 2] * WORDS))
          .lanewise(OR, fromArray(MASK, masks, unions[at + 3] * WORDS))
          .lanewise(OR, fromArray(MASK, masks, unions[at + 4] * WORDS))
          .lanewise(OR, fromArray(MASK, masks, unions[at + 5] * WORDS))
          .lanewise(OR, fromArray(MASK, masks, unions[at + 6] * WORDS))
          .lanewise(OR, fromArray(MASK, masks, unions[at + 7] * WORDS))
          .lanewise(OR, fromArray(MASK, masks, unions[at + 8] * WORDS))
          .intoArray(masks, unions[at] * WORDS);
    }
  }

  @Override
  void descendToBlocks(int[] tests, int blocks, long[] masks, long[] reached, long[] turns) {
    Arrays.fill(reached, WORDS, 2 * WORDS, -1);
    Arrays.fill(turns, 0);
    for (int level = 1; level < blocks; level *= 2) {
      LongVector turn = fromArray(MASK, turns, turnOf(level, blocks) * WORDS);
      for (int place = level; place < 2 * level; place++) {
        LongVector rows = fromArray(MASK, reached, place * WORDS);
        LongVector second = rows.lanewise(AND, fromArray(MASK, masks, tests[place] * WORDS));
        rows.lanewise(XOR, second).intoArray(reached, 2 * place * WORDS);
        second.intoArray(reached, (2 * place + 1) * WORDS);
        turn = turn.lanewise(OR, second);
      }
      turn.intoArray(turns, turnOf(level, blocks) * WORDS);
    }
  }

  /** A place's name spells the turns that lead to it from the block's root `r`, and holds the rows that reach it. */
  @Override
  void descendBlocks(int[] tests, int blocks, long[] masks, long[] reached, long[] turns) {
    LongVector first = fromArray(MASK, turns, 3 * WORDS), second = fromArray(MASK, turns, 2 * WORDS);
    LongVector third = fromArray(MASK, turns, WORDS), fourth = fromArray(MASK, turns, 0);
    for (int block = blocks, at = blocks; block < 2 * blocks; block++, at += BLOCK) {
      LongVector r = fromArray(MASK, reached, block * WORDS);
      LongVector r1 = r.lanewise(AND, fromArray(MASK, masks, tests[at + 1] * WORDS));
      first = first.lanewise(OR, r1);
      LongVector h = r.lanewise(XOR, r1);
      for (int half = 0; half < 2; half++, h = r1) {
        LongVector h1 = h.lanewise(AND, fromArray(MASK, masks, tests[at + 2 + half] * WORDS));
        LongVector h0 = h.lanewise(XOR, h1);
        LongVector h01 = h0.lanewise(AND, fromArray(MASK, masks, tests[at + 4 + 2 * half] * WORDS));
        LongVector h11 = h1.lanewise(AND, fromArray(MASK, masks, tests[at + 5 + 2 * half] * WORDS));
        int last = at + 8 + 4 * half;
        second = second.lanewise(OR, h1);
        third = third.lanewise(OR, h01).lanewise(OR, h11);
        fourth = fourth
            .lanewise(OR, h0.lanewise(XOR, h01).lanewise(AND, fromArray(MASK, masks, tests[last] * WORDS)))
            .lanewise(OR, h01.lanewise(AND, fromArray(MASK, masks, tests[last + 1] * WORDS)))
            .lanewise(OR, h1.lanewise(XOR, h11).lanewise(AND, fromArray(MASK, masks, tests[last + 2] * WORDS)))
            .lanewise(OR, h11.lanewise(AND, fromArray(MASK, masks, tests[last + 3] * WORDS)));
      }
    }
    first.intoArray(turns, 3 * WORDS);
    second.intoArray(turns, 2 * WORDS);
    third.intoArray(turns, WORDS);
    fourth.intoArray(turns, 0);
  }

  @Override
  void swap(long[] turns, int distance, long lowBits) {
    for (int pair = 0; pair < MAX_DEPTH / 2; pair++) {
      int at = (pair + (pair & -distance)) * WORDS, other = at + distance * WORDS;
      LongVector low = fromArray(MASK, turns, at), high = fromArray(MASK, turns, other);
      LongVector difference = low.lanewise(LSHR, distance).lanewise(XOR, high).lanewise(AND, lowBits);
      low.lanewise(XOR, difference.lanewise(LSHL, distance)).intoArray(turns, at);
      high.lanewise(XOR, difference).intoArray(turns, other);
    }
  }
}
