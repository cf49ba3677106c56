// Sums of fixed-point gradients by bin.
//
// A block sums one group of columns in 32-bit cells of shared memory, laid out [gradient | Hessian][bin][32 places].
// A thread adds 16 bins of a row, and a warp's lanes visit their columns in 16 different orders. So they hit 32
// different banks, whatever the bins are. With 16 columns to a group, odd and even lanes take different rows and keep
// a copy each. A cell that overflows carries into the 64-bit histogram, so the sums are exact.

constexpr int FLUSH_COST = 1024;  // emptying the cells costs about as much as adding this many rows
constexpr int CHANNEL_CELLS = BINS * 32;
constexpr int CHECKED_TOGETHER = 4;  // columns whose additions are in flight before one test for overflow
constexpr bool HAS_ROOM_FOR_MANY_BLOCKS = __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10;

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

// Hides where a value came from. The compiler would otherwise work it out again in every turn of the hot loop.
__device__ inline u32 kept_in_register(u32 value) { return __shfl_sync(ALL_LANES, value, threadIdx.x & 31); }

template <int BYTE_OFFSET>
__device__ inline u32 add_to_cell(u32 address, u32 amount) {
  u32 before;
  asm volatile("atom.shared.add.u32 %0, [%1 + %2], %3;" : "=r"(before) : "r"(address), "n"(BYTE_OFFSET), "r"(amount));
  return before;
}

// The histogram of one node and one group of columns, in global memory.
struct GroupHistogram {
  u64* sums;
  const int* bin_offsets;  // and where the last column's bins end
  int columns, place_mask;
};

// One thread's way through the cells.
struct CellAdder {
  u32 first_address;  // of bin 0 in this thread's first place. Place ^ step is at address ^ 4 x step.
  u32 byte_order;

  __device__ explicit CellAdder(const void* cells) {
    u32 turn = threadIdx.x >> 1 & 15;
    first_address = kept_in_register((u32)__cvta_generic_to_shared(cells) + 4 * ((threadIdx.x & 1) * 16 + turn));
    byte_order = kept_in_register(0x3210 ^ 0x1111 * (turn & 3));
  }

  __device__ void carry(const GroupHistogram& out, u32 address, int channel, int amount) const {
    int column = address >> 2 & out.place_mask, bin = (address >> 7) - (first_address >> 7);
    if (column >= out.columns) return;
    atomicAdd(out.sums + 2 * (i64)(out.bin_offsets[column] + bin) + channel, (u64)amount << 32);
  }

  __device__ void add(uint4 bins, int gradient, u32 hessian, const GroupHistogram& out) const {
    // Move the bin of place (first place ^ step) to byte `step`, so that the loop below has constant selectors.
    if (first_address & 16) bins = make_uint4(bins.y, bins.x, bins.w, bins.z);
    if (first_address & 32) bins = make_uint4(bins.z, bins.w, bins.x, bins.y);
    u32 words[4] = {bins.x, bins.y, bins.z, bins.w};
    int sign = gradient >> 31, gradient_room = 0x7fffffff - abs(gradient);
#pragma unroll
    for (int first = 0; first < 16; first += CHECKED_TOGETHER) {
      u32 addresses[CHECKED_TOGETHER], old_hessians[CHECKED_TOGETHER];
      int old_gradients[CHECKED_TOGETHER];
#pragma unroll
      for (int each = 0; each < CHECKED_TOGETHER; each++) {
        int step = first + each;
        u32 word = __byte_perm(words[step / 4], 0, byte_order);
        addresses[each] = __dp4a(word, 128u << 8 * (step % 4), first_address ^ 4 * step);
        old_gradients[each] = add_to_cell<0>(addresses[each], gradient) ^ sign;
        old_hessians[each] = add_to_cell<4 * CHANNEL_CELLS>(addresses[each], hessian);
      }
      int worst_gradient = old_gradients[0];
      u32 worst_hessian = old_hessians[0];
#pragma unroll
      for (int each = 1; each < CHECKED_TOGETHER; each++) {
        worst_gradient = max(worst_gradient, old_gradients[each]);
        worst_hessian = max(worst_hessian, old_hessians[each]);
      }
      if (worst_gradient <= gradient_room && worst_hessian <= ~hessian) continue;
#pragma unroll
      for (int each = 0; each < CHECKED_TOGETHER; each++) {
        if (old_gradients[each] > gradient_room) carry(out, addresses[each], 0, sign | 1);
        if (old_hessians[each] > ~hessian) carry(out, addresses[each], 1, 1);
      }
    }
  }
};

// Four neighbouring threads take two bins of one column, which are one 32-byte sector of the global histogram.
__device__ inline void flush(const int* cells, const GroupHistogram& out) {
  int channel = threadIdx.x & 1, place = threadIdx.x >> 2 & 31, column = place & out.place_mask;
  if (column >= out.columns) return;
  int bins = out.bin_offsets[column + 1] - out.bin_offsets[column];
  u64* sums = out.sums + 2 * (i64)out.bin_offsets[column] + channel;
#pragma unroll 4
  for (int bin = (threadIdx.x >> 7) * 2 + (threadIdx.x >> 1 & 1); bin < bins; bin += HISTOGRAM_THREADS / 64) {
    int cell = cells[channel * CHANNEL_CELLS + bin * 32 + place];
    if (cell) atomicAdd(sums + 2 * bin, channel ? (u64)(u32)cell : (u64)(i64)cell);
  }
}

// Blocks take equal parts of the work of all pairs and groups. `order` is null at the root, where rows are in order.
// If `gradients` is null, the rows are counted instead.
extern "C" __global__ void __launch_bounds__(HISTOGRAM_THREADS, HAS_ROOM_FOR_MANY_BLOCKS ? HISTOGRAM_BLOCKS : 1)
    build_histograms(const Tree* tree, const Node* nodes, i64 first_slot, const int2* ranges, const i64* work,
                     const int* __restrict__ order, const float2* __restrict__ gradients,
                     const char* __restrict__ by_row, i64 rows, i64 columns, i64 group_width, const int* bin_offsets,
                     Sums* histograms, i64 slot_bins) {
  extern __shared__ __align__(128) int4 cells[];
  const CellAdder adder(cells);
  int pairs = (tree->batch_size + 1) / 2, groups = (columns + group_width - 1) / group_width;
  int is_wide = group_width == 32, stride = HISTOGRAM_THREADS >> is_wide;
  float gradient_scale = exact_narrow(tree->gradient_scale), hessian_scale = exact_narrow(tree->hessian_scale);
  i64 total = work[pairs] * groups, at = total * blockIdx.x / gridDim.x, stop = total * (blockIdx.x + 1) / gridDim.x;
  for (int pair = pair_at(work, pairs, at / groups); at < stop;) {
    while (work[pair + 1] * groups <= at) pair++;
    i64 span = work[pair + 1] - work[pair], inside = at - work[pair] * groups;
    int group = inside / span, skipped = inside - group * span, taken = min(span - skipped, stop - at);
    at += taken;
    int2 range = ranges[built_node(tree, nodes, first_slot, pair)];
    int begin = range.x + skipped, end = min(begin + taken, range.y), first_column = group * group_width;
    if (begin >= end) continue;

    GroupHistogram out = {(u64*)(histograms + (first_slot + pair) * slot_bins), bin_offsets + first_column,
                          (int)columns - first_column, (int)group_width - 1};
    const char* own_bins = by_row + group * rows * group_width + 16 * (threadIdx.x & is_wide);
    // A row's number is fetched two turns ahead, and its bins and gradients one turn ahead. Past the end, the last
    // row is fetched again, which is cheaper than a test.
    auto row_at = [&](int place) -> u32 { return order ? order[min(place, end - 1)] : min(place, end - 1); };
    uint4 next_bins;
    float2 next_pair;
    auto fetch = [&](u32 row) {
      next_bins = __ldg((const uint4*)(own_bins + (u64)row * (u32)group_width));
      if (gradients) next_pair = gradients[row];
    };
    int place = begin + (threadIdx.x >> is_wide);
    u32 next_row = row_at(place + stride);
    fetch(row_at(place));
    for (int cell = threadIdx.x; cell < 2 * CHANNEL_CELLS / 4; cell += HISTOGRAM_THREADS) cells[cell] = {0, 0, 0, 0};
    __syncthreads();
    for (; place < end; place += stride) {
      uint4 bins = next_bins;
      int2 amounts = gradients ? fixed_point(next_pair, gradient_scale, hessian_scale) : make_int2(1, 0);
      fetch(next_row);
      next_row = row_at(place + 2 * stride);
      adder.add(bins, amounts.x, amounts.y, out);
    }
    __syncthreads();
    flush((const int*)cells, out);
    __syncthreads();
  }
}
