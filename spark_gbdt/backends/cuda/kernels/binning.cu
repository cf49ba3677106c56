// Reads a float32 `matrix` (rows, features) of raw values, whose strides count floats. `count_buckets` counts them in
// the buckets of the quantile sketch. `bin_rows` writes their bins to `by_row` (groups, block_rows, group_width) and
// `by_column` (bytes of a row, block_rows). The CPU twin is cpu/binning.py.

// Maps subnormals and -0 to 0.
__device__ inline float canonical(float value) { return fabsf(value) < MIN_NORMAL ? 0.0f : value; }

// Adds each value's weight to its bucket in `weights` (buckets,), and tracks the bucket's smallest key (complemented)
// and largest key in `extremes` (buckets, 2). A block takes one feature (x) and a range of rows (y), so blocks that run
// together read the same rows.
extern "C" __global__ void count_buckets(const float* matrix, i64 rows, i64 row_stride, i64 feature_stride,
                                       const i64* row_weights, const u32* features, const u32* first_ranges,
                                       const u32* lows, const u32* highs, const u32* shifts, const u32* first_buckets,
                                       u64* weights, u64* extremes) {
  const float* values = matrix + features[blockIdx.x] * feature_stride;
  u32 first_range = first_ranges[blockIdx.x], range_count = first_ranges[blockIdx.x + 1] - first_range;
  i64 end = rows * (blockIdx.y + 1) / gridDim.y;
  for (i64 first = rows * blockIdx.y / gridDim.y; first < end; first += blockDim.x) {
    i64 row = first + threadIdx.x;
    float value = row < end ? canonical(values[row * row_stride]) : 0.0f;
    int bits = __float_as_int(value);
    u32 key = bits ^ ((bits >> 31) | 0x80000000u), range = first_range;
    for (u32 remaining = range_count; remaining > 1; remaining -= remaining >> 1)
      if (lows[range + (remaining >> 1)] <= key) range += remaining >> 1;
    bool counts = row < end && value == value && lows[range] <= key && key <= highs[range];
    i64 bucket = counts ? first_buckets[range] + ((key - lows[range]) >> shifts[range]) : -1ll;

    // A feature with few values would contend for a few addresses, so without weights one lane adds for all lanes in
    // its bucket.
    u32 sharers = __match_any_sync(ALL_LANES, (int)bucket);
    if (!counts) continue;
    if (row_weights) atomicAdd(weights + bucket, (u64)row_weights[row]);
    else if (__ffs(sharers) - 1 == (threadIdx.x & 31)) atomicAdd(weights + bucket, (u64)__popc(sharers));
    if (__ldcg(extremes + 2 * bucket) < ~key) atomicMax(extremes + 2 * bucket, (u64)~key);
    if (__ldcg(extremes + 2 * bucket + 1) < key) atomicMax(extremes + 2 * bucket + 1, (u64)key);
  }
}

// Bins the values by binary search, with one thread for each row (x) and group of bytes (y). `by_column` may be null.
extern "C" __global__ void bin_rows(const float* matrix, i64 rows, i64 row_stride, i64 feature_stride,
                                    const int* features, const u8* is_categorical, const float* edges,
                                    const int* edge_offsets, const int* bin_counts, const int* slot_columns,
                                    const int* slot_bits, i64 byte_slots, uint4* by_row, u8* by_column, i64 block_rows,
                                    i64 group_width, i64 first_row) {
  i64 row = first_thread_item();
  if (row >= rows) return;
  auto bin_of = [&](int column) {
    const float* column_edges = edges + edge_offsets[column];
    float value = canonical(matrix[row * row_stride + features[column] * feature_stride]);
    u32 bin = 0, last = bin_counts[column] - 1;  // NaN follows the edges
    for (int step = BINS / 2; step; step /= 2)
      if (column_edges[min(bin + step - 1, last)] <= value) bin += step;
    return is_categorical[column] && bin && column_edges[bin - 1] != value ? 0 : bin;
  };
  // Unrolling these loops would take seconds to compile.
#pragma unroll 1
  for (int half = 0; half < group_width / 16; half++) {
    uint4 words = {};
#pragma unroll 1
    for (int each = 0; each < 16; each++) {
      i64 byte_slot = blockIdx.y * group_width + 16 * half + each;
      u32 byte = 0;
      if (byte_slot < byte_slots) {
        const int* members = slot_columns + COLUMNS_PER_SLOT * byte_slot;
        byte = bin_of(members[0]);
#pragma unroll 1
        for (int member = 1; member < COLUMNS_PER_SLOT && members[member] >= 0; member++)
          byte |= bin_of(members[member]) << (member * slot_bits[byte_slot]);
        if (by_column) by_column[byte_slot * block_rows + first_row + row] = byte;
      }
      // The byte is shifted in from the top.
      words = {__funnelshift_r(words.x, words.y, 8), __funnelshift_r(words.y, words.z, 8),
               __funnelshift_r(words.z, words.w, 8), __funnelshift_r(words.w, byte, 8)};
    }
    by_row[(blockIdx.y * block_rows + first_row + row) * (group_width / 16) + half] = words;
  }
}
