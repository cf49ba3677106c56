// Kernels that send rows down the growing tree.

constexpr int ROWS_PER_THREAD = PARTITION_TILE / PARTITION_THREADS;
constexpr int STAGED_NODES = 511;
constexpr bool HAS_ROOM_FOR_MANY_BLOCKS = __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10;

// For one block. Starts each pair's ranges at the two ends of its parent's, and lays the parents' tiles end to end.
__device__ inline void plan_pairs(int batch_first, int pairs, const Node* nodes, int2* ranges, i64* work) {
  i64 total = 0;
  for (int first = 0; first < pairs; first += blockDim.x) {
    int pair = first + threadIdx.x, left = batch_first + 2 * pair;
    int2 range = pair < pairs ? ranges[nodes[left].parent] : make_int2(0, 0);
    i64 before = block_exclusive_sum((range.y - range.x + PARTITION_TILE - 1) / PARTITION_TILE, total);
    if (pair >= pairs) continue;
    work[pair] = before;
    ranges[left] = make_int2(range.x, range.x), ranges[left + 1] = make_int2(range.y, range.y);
  }
  if (!threadIdx.x) work[pairs] = total;
}

extern "C" __global__ void plan_partition(const Tree* tree, const Node* nodes, int2* ranges, i64* work) {
  plan_pairs(tree->batch_first, tree->batch_size / 2, nodes, ranges, work);
}

// One block for a tile. Tiles land in any order, which integer sums do not mind. `source` may be null at the root.
// It saves a launch by clearing the batch's slots, unless `cleared_cells` is 0.
extern "C" __global__ void __launch_bounds__(PARTITION_THREADS)
    partition_rows(const Tree* tree, const Node* nodes, int2* ranges, const i64* work,
                   const u8* __restrict__ grouped_bins, i64 block_rows, i64 group_width, const i64* entry_starts,
                   const u32* entries, const int* locations, const u8* zero_bins, const int* __restrict__ source,
                   int* __restrict__ target, i64 first_slot, Sums* histograms, i64 cleared_cells) {
  __shared__ int lefts_by_warp[PARTITION_THREADS / 32], left_start, right_start;
  int pairs = tree->batch_size / 2, lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  i64 tiles = work[pairs];
  clear_slots(tree, first_slot, histograms, cleared_cells);
  if (blockIdx.x >= tiles) return;
  int pair = pair_at(work, pairs, blockIdx.x), left = tree->batch_first + 2 * pair, parent = nodes[left].parent;
  int2 range = ranges[parent];
  int begin = range.x + (blockIdx.x - work[pair]) * PARTITION_TILE, size = min(PARTITION_TILE, range.y - begin);
  int column = nodes[parent].column, location = locations[column];
  u32 left_bins = nodes[parent].left_bins[lane & 7];

  int first_place = warp * 32 * ROWS_PER_THREAD + lane, rows[ROWS_PER_THREAD], bins[ROWS_PER_THREAD], warp_lefts = 0;
  u32 going_left[ROWS_PER_THREAD];
#pragma unroll
  for (int each = 0; each < ROWS_PER_THREAD; each++) {
    int place = first_place + 32 * each;
    rows[each] = place >= size ? -1 : source ? source[begin + place] : begin + place;
  }
  if (location >= 0) {
    u32 width = group_width, in_group = location >> 8 & (width - 1), mask = (1 << (location >> 4 & 15)) - 1;
    const u8* own_bins = grouped_bins + ((location >> 8) - in_group) * block_rows + in_group;
#pragma unroll
    for (int each = 0; each < ROWS_PER_THREAD; each++)
      bins[each] = rows[each] < 0 ? 0 : own_bins[(u64)(u32)rows[each] * width] >> (location & 15) & mask;
  } else {
#pragma unroll
    for (int each = 0; each < ROWS_PER_THREAD; each++)
      bins[each] = rows[each] < 0 ? 0 : sparse_bin(entry_starts, entries, rows[each], column, zero_bins[column]);
  }
#pragma unroll
  for (int each = 0; each < ROWS_PER_THREAD; each++) {
    bool goes_left = __shfl_sync(ALL_LANES, left_bins, bins[each] >> 5) >> (bins[each] & 31) & 1;
    going_left[each] = __ballot_sync(ALL_LANES, goes_left && rows[each] >= 0);
    warp_lefts += __popc(going_left[each]);
  }
  if (!lane) lefts_by_warp[warp] = warp_lefts;
  __syncthreads();

  int lefts_before = 0, lefts = 0;
  for (int other = 0; other < PARTITION_THREADS / 32; other++) {
    lefts += lefts_by_warp[other];
    if (other < warp) lefts_before += lefts_by_warp[other];
  }
  if (threadIdx.x == 0) left_start = atomicAdd(&ranges[left].y, lefts);
  if (threadIdx.x == 32) right_start = atomicSub(&ranges[left + 1].x, size - lefts) - (size - lefts);
  __syncthreads();
#pragma unroll
  for (int each = 0; each < ROWS_PER_THREAD; each++) {
    int rank = lefts_before + __popc(going_left[each] & ((1u << lane) - 1)), place = first_place + 32 * each;
    int destination = going_left[each] >> lane & 1 ? left_start + rank : right_start + place - rank;
    if (rows[each] >= 0) target[destination] = rows[each];
    lefts_before += __popc(going_left[each]);
  }
}

// The part of a node that a walk reads. Its odd length in words spreads the nodes over all banks.
struct StagedNode {
  int location, left;  // the location of a sparse column is its complement
  float value;
  u32 left_bins[BINS / 32];
};

struct StoredRows {
  const u8* __restrict__ by_row;
  i64 rows;
  int width_bits;
  const i64* entry_starts;
  const u32* entries;
  const int* locations;
  const u8* zero_bins;

  __device__ int locate(const StagedNode& node) const { return node.location; }
  __device__ int locate(const Node& node) const {
    return locations[node.column] < 0 ? ~node.column : locations[node.column];
  }

  __device__ u32 bin(i64 row, int location) const {
    if (location < 0) return sparse_bin(entry_starts, entries, row, ~location, zero_bins[~location]);
    return dense_bin(by_row, rows, width_bits, row, location);
  }
};

__device__ inline void arrive(i64 row, int leaf, float value, float margin, float* margins, int* leaves) {
  if (margins) margins[row] = exact_add(margin, value);
  else leaves[row] = leaf;
}

template <class AnyNode>
__device__ inline void walk_rows(const AnyNode* nodes, const StoredRows& stored, float* __restrict__ margins,
                                 int* leaves) {
  for (i64 row = first_thread_item(); row < stored.rows; row += grid_threads()) {
    float margin = margins ? margins[row] : 0.0f;
    int at = 0;
    for (int left; (left = nodes[at].left) != at;) {
      u32 bin = stored.bin(row, stored.locate(nodes[at]));
      at = left + (~nodes[at].left_bins[bin >> 5] >> (bin & 31) & 1);
    }
    arrive(row, at, nodes[at].value, margin, margins, leaves);
  }
}

// For a dense row of one group, which waits in registers. `left` then also holds the location, above 16 bits.
__device__ inline void walk_short_rows(const StagedNode* nodes, const StoredRows& stored, float* __restrict__ margins,
                                       int* leaves) {
  for (i64 row = first_thread_item(); row < stored.rows; row += grid_threads()) {
    const uint4* halves = (const uint4*)(stored.by_row + (row << stored.width_bits));
    uint4 low = __ldg(halves), high = __ldg(halves + (stored.width_bits > 4));
    float margin = margins ? margins[row] : 0.0f;
    u32 at = 0;
    for (u32 link; ((link = nodes[at].left) & 65535) != at;) {
      u32 place = link >> 24, within = place & 7;
      u32 first = place & 8 ? __byte_perm(low.z, low.w, within) : __byte_perm(low.x, low.y, within);
      u32 second = place & 8 ? __byte_perm(high.z, high.w, within) : __byte_perm(high.x, high.y, within);
      u32 bin = (place & 16 ? second : first) >> (link >> 16 & 15) & (1 << (link >> 20 & 15)) - 1;
      at = (link & 65535) + (~nodes[at].left_bins[bin >> 5] >> (bin & 31) & 1);
    }
    arrive(row, at, nodes[at].value, margin, margins, leaves);
  }
}

// Adds to `margins` or fills `leaves`. Walks the rows in their own order, which reads and writes far less than going
// by the leaves' lists of rows.
extern "C" __global__ void __launch_bounds__(1024, HAS_ROOM_FOR_MANY_BLOCKS ? 2 : 1)
    walk(const Tree* tree, const Node* nodes, const u8* by_row, i64 rows, i64 group_width, const i64* entry_starts,
         const u32* entries, const int* locations, const u8* zero_bins, i64 is_short, float* margins, int* leaves) {
  __shared__ StagedNode staged[STAGED_NODES];
  const StoredRows stored = {by_row, rows, __ffs((int)group_width) - 1, entry_starts, entries, locations, zero_bins};
  int count = tree->batch_first + tree->batch_size;
  if (count > STAGED_NODES) return walk_rows(nodes, stored, margins, leaves);
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const Node& node = nodes[index];
    staged[index].location = stored.locate(node), staged[index].left = node.left, staged[index].value = node.value;
    if (is_short) staged[index].left |= staged[index].location << 16;
    for (int word = 0; word < BINS / 32; word++) staged[index].left_bins[word] = node.left_bins[word];
  }
  __syncthreads();
  if (is_short) walk_short_rows(staged, stored, margins, leaves);
  else walk_rows(staged, stored, margins, leaves);
}
