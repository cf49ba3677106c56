// Reduces and scans arrays. Only integers are summed, so the results do not depend on the order.

// Applies OP_ADD, OP_MAXIMUM or OP_MINIMUM to two words of the job's type.
__device__ inline u64 combine_words(const Job& job, u64 a, u64 b) {
  if (job.operation == OP_ADD) return a + b;
  with_type(job.type, [&](auto zero) {
    auto x = from_word<decltype(zero)>(a), y = from_word<decltype(zero)>(b);
    a = to_word(job.operation == OP_MAXIMUM ? maximum(x, y) : minimum(x, y));
  });
  return a;
}

// Reduces the rows of `a`, which have the job's `length` and `stride`, to `out` (rows, parts). A block takes one part
// (y) of one row (x), so blocks that run together read the same rows of a transposed matrix.
extern "C" __global__ void reduce_rows(const Job job) {
  __shared__ u64 by_warp[32];
  u64 row = job.a.address + blockIdx.x * job.a.strides[2];
  Words totals = {};
  for (i64 tile = blockIdx.y; tile * ARRAY_ITEMS * blockDim.x < job.length; tile += gridDim.y) {
    Words a;
    FOR_ITEMS a[item] = row + min(item_index(tile, item), job.length - 1) * job.stride;
    read_words(job.a.type, a);
    if (job.operation == OP_ADD) FOR_ITEMS totals[item] += item_index(tile, item) < job.length ? a[item] : 0;
    else FOR_ITEMS totals[item] = tile == blockIdx.y ? a[item] : combine_words(job, totals[item], a[item]);
  }
  FOR_ITEMS if (item) totals[0] = combine_words(job, totals[0], totals[item]);
#pragma unroll 1
  for (int distance = 16; distance; distance /= 2)
    totals[0] = combine_words(job, totals[0], __shfl_xor_sync(ALL_LANES, totals[0], distance));
  if (!(threadIdx.x & 31)) by_warp[threadIdx.x >> 5] = totals[0];
  __syncthreads();
  if (threadIdx.x) return;
#pragma unroll 1
  for (int warp = 1; warp < blockDim.x >> 5; warp++) totals[0] = combine_words(job, totals[0], by_warp[warp]);
  u64 address = job.out.address + (blockIdx.x * (u64)gridDim.y + blockIdx.y) * job.out.strides[2];
  for (int byte = 0; byte < job.out.strides[2]; byte++) ((u8*)address)[byte] = totals[0] >> (8 * byte);
}

// Reads this thread's items of a flat `a`, with 0 for those past the end.
__device__ inline void read_terms(const Job& job, Words& terms) {
  FOR_ITEMS terms[item] = job.a.address + min(item_index(blockIdx.x, item), job.size - 1) * job.a.strides[2];
  read_words(job.a.type, terms);
  FOR_ITEMS if (item_index(blockIdx.x, item) >= job.size) terms[item] = 0;
}

// Writes the sum of each tile of `a` to the int64 `out`.
extern "C" __global__ void sum_tiles(const Job job) {
  Words terms;
  read_terms(job, terms);
  i64 own = 0, total = 0;
  FOR_ITEMS own += terms[item];
  block_exclusive_sum(own, total);
  if (!threadIdx.x) ((i64*)job.out.address)[blockIdx.x] = total;
}

// Writes the running sums of `a` to the int64 `out`, or for OP_NONZERO the indices of its true elements. `b` has the
// running sums of the tiles.
extern "C" __global__ void scan_tiles(const Job job) {
  Words terms;
  read_terms(job, terms);
  i64 total = blockIdx.x ? ((i64*)job.b.address)[blockIdx.x - 1] : 0, *out = (i64*)job.out.address;
  FOR_ITEMS {
    i64 index = item_index(blockIdx.x, item), before = block_exclusive_sum(terms[item], total);
    if (job.operation == OP_ADD && index < job.size) out[index] = before + terms[item];
    if (job.operation == OP_NONZERO && terms[item]) out[before] = index;
  }
}
