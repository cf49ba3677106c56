// Sums of fixed-point gradients by bin.
//
// A block sums one group of columns in 32-bit cells of shared memory, laid out [bin][gradient | Hessian][32 places].
// A thread adds the 16 bins of half a row, and a warp's lanes visit their columns in 16 different orders. So they hit
// 32 different banks, whatever the bins are. With 16 columns to a group, odd and even lanes take different rows and
// keep a copy each. A cell that overflows carries into the 64-bit histogram, so the sums are exact.

constexpr int FLUSH_COST = 1024;  // emptying the cells costs about as much as adding this many rows
constexpr int CELLS = BINS * 64;
constexpr int CHECKED_TOGETHER = 4;  // columns whose additions are in flight before one test for overflow

// Lays the pairs' work end to end.
extern "C" __global__ void plan_histograms(const Tree* tree, const Node* nodes, i64 first_slot, const int2* ranges,
                                           i64* work) {
  int pairs = (tree->batch_size + 1) / 2;
  i64 total = 0;
  for (int first = 0; first < pairs; first += blockDim.x) {
    int pair = first + threadIdx.x;
    int2 range = pair < pairs ? ranges[built_node(tree, nodes, first_slot, pair)] : make_int2(0, 0);
    i64 before = block_exclusive_sum(range.y > range.x ? range.y - range.x + FLUSH_COST : 0, total);
    if (pair < pairs) work[pair] = before;
  }
  if (!threadIdx.x) work[pairs] = total;
}

// The histogram of one node and one group of columns, in global memory.
struct GroupHistogram {
  u64* sums;
  const int *bin_offsets, *bin_counts;
  int columns, place_mask;

  __device__ void add(int place, int bin, int channel, i64 amount) const {
    int column = place & place_mask;
    if (column < columns) atomicAdd(sums + 2 * (i64)(bin_offsets[column] + bin) + channel, (u64)amount);
  }
};

__device__ inline void add_half_row(char* cells, uint4 bins, int gradient, u32 hessian, const GroupHistogram& out) {
  // Move the bin of column (step ^ turn) to byte `step`, so that the loop below has constant selectors.
  u32 turn = threadIdx.x >> 1 & 15, byte_order = 0x3210 ^ 0x1111 * (turn & 3);
  if (turn & 4) bins = make_uint4(bins.y, bins.x, bins.w, bins.z);
  if (turn & 8) bins = make_uint4(bins.z, bins.w, bins.x, bins.y);
  u32 words[4] = {bins.x, bins.y, bins.z, bins.w}, first_place_bytes = 4 * ((threadIdx.x & 1) * 16 + turn);
  int sign = gradient >> 31, gradient_room = 0x7fffffff - abs(gradient);
#pragma unroll
  for (int first = 0; first < 16; first += CHECKED_TOGETHER) {
    u32 addresses[CHECKED_TOGETHER], old_hessians[CHECKED_TOGETHER];
    int old_gradients[CHECKED_TOGETHER];
    bool overflowed = false;
#pragma unroll
    for (int each = 0; each < CHECKED_TOGETHER; each++) {
      int step = first + each;
      u32 word = __byte_perm(words[step / 4], 0, byte_order);
      addresses[each] = __byte_perm(word, first_place_bytes, 0x5504 | step % 4 << 4) ^ 4 * step;  // bin x 256 + place x 4
      old_gradients[each] = atomicAdd((int*)(cells + addresses[each]), gradient);
      old_hessians[each] = atomicAdd((u32*)(cells + addresses[each] + 128), hessian);
    }
#pragma unroll
    for (int each = 0; each < CHECKED_TOGETHER; each++)
      overflowed |= ((old_gradients[each] ^ sign) > gradient_room) | (old_hessians[each] > ~hessian);
    if (!overflowed) continue;
#pragma unroll
    for (int each = 0; each < CHECKED_TOGETHER; each++) {
      int place = addresses[each] >> 2 & 31, bin = addresses[each] >> 8;
      if ((old_gradients[each] ^ sign) > gradient_room) out.add(place, bin, 0, sign ? -(1ll << 32) : 1ll << 32);
      if (old_hessians[each] > ~hessian) out.add(place, bin, 1, 1ll << 32);
    }
  }
}

// Four neighbouring threads take two bins of one column, which are one 32-byte sector of the global histogram.
__device__ inline void flush(int* cells, const GroupHistogram& out) {
  int channel = threadIdx.x & 1, place = threadIdx.x >> 2 & 31, column = place & out.place_mask;
  bool is_real = column < out.columns;
  int bins = is_real ? out.bin_counts[column] : 0;
  u64* sums = out.sums + (is_real ? 2 * (i64)out.bin_offsets[column] : 0) + channel;
  for (int bin = (threadIdx.x >> 7) * 2 + (threadIdx.x >> 1 & 1); bin < bins; bin += HISTOGRAM_THREADS / 64) {
    int cell = cells[bin * 64 + channel * 32 + place];
    if (cell) atomicAdd(sums + 2 * bin, channel ? (u64)(u32)cell : (u64)(i64)cell);
  }
}

// Blocks take equal parts of the work of all pairs and groups. `order` is null at the root, where rows are in order.
// If `gradients` is null, the rows are counted instead.
extern "C" __global__ void __launch_bounds__(HISTOGRAM_THREADS, __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 ||
                                                                        __CUDA_ARCH__ / 100 == 10 ? HISTOGRAM_BLOCKS : 1)
    build_histograms(const Tree* tree, const Node* nodes, i64 first_slot, const int2* ranges, const i64* work,
                     const int* __restrict__ order, const float2* __restrict__ gradients,
                     const uint4* __restrict__ by_row, i64 rows, i64 columns, i64 group_width, const int* bin_offsets,
                     const int* bin_counts, Sums* histograms, i64 slot_bins) {
  extern __shared__ int4 shared_cells[];
  int pairs = (tree->batch_size + 1) / 2, groups = (columns + group_width - 1) / group_width;
  int is_wide = group_width == 32, stride = HISTOGRAM_THREADS >> is_wide;
  float gradient_scale = tree->gradient_scale, hessian_scale = tree->hessian_scale;
  i64 total = work[pairs] * groups, at = total * blockIdx.x / gridDim.x, stop = total * (blockIdx.x + 1) / gridDim.x;
  while (at < stop) {
    int pair = pair_at(work, pairs, at / groups);
    i64 span = work[pair + 1] - work[pair], inside = at - work[pair] * groups;
    int group = inside / span, skipped = inside - group * span, taken = min(span - skipped, stop - at);
    at += taken;
    int2 range = ranges[built_node(tree, nodes, first_slot, pair)];
    int begin = range.x + skipped, end = min(begin + taken, range.y), first_column = group * group_width;
    if (begin >= end) continue;

    GroupHistogram out = {(u64*)(histograms + (first_slot + pair) * slot_bins), bin_offsets + first_column,
                          bin_counts + first_column, (int)columns - first_column, (int)group_width - 1};
    const uint4* half_rows = by_row + (group * rows << is_wide) + (threadIdx.x & is_wide);
    // A row's number is fetched two turns ahead, and its bins and gradients one turn ahead.
    int place = begin + (threadIdx.x >> is_wide), next_row = 0;
    uint4 next_bins;
    float2 next_pair;
    auto row_at = [&](int position) { return position < end && order ? order[position] : position; };
    auto fetch = [&](int row) {
      next_bins = half_rows[(i64)row << is_wide];
      if (gradients) next_pair = gradients[row];
    };
    if (place < end) fetch(row_at(place));
    next_row = row_at(place + stride);
    for (int cell = threadIdx.x; cell < CELLS / 4; cell += HISTOGRAM_THREADS) shared_cells[cell] = make_int4(0, 0, 0, 0);
    __syncthreads();
    for (; place < end; place += stride) {
      uint4 bins = next_bins;
      int gradient = 1, hessian = 0;
      if (gradients) {
        gradient = __float2int_rn(exact_multiply(next_pair.x, gradient_scale));
        hessian = max(__float2int_rn(exact_multiply(next_pair.y, hessian_scale)), __float_as_int(next_pair.y) > 0);
      }
      if (place + stride < end) fetch(next_row);
      next_row = row_at(place + 2 * stride);
      add_half_row((char*)shared_cells, bins, gradient, hessian, out);
    }
    __syncthreads();
    flush((int*)shared_cells, out);
    __syncthreads();
  }
}
