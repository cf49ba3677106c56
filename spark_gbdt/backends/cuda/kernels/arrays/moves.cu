// Copies, selects, gathers and scatters elements, and searches a sorted array. A block takes one tile of the job.

// Converts `a` to the output's type. For OP_ARANGE the input is each element's index.
extern "C" __global__ void copy_elements(const Job job) {
  Items items(job);
  Words a;
  read_items(items, job.a, a);
  if (job.operation == OP_ARANGE) FOR_ITEMS a[item] = items.inner[item];
  convert_words(job.operation == OP_ARANGE ? TYPE_INT64 : job.a.type, job.type, a);
  write_items(job, items, a);
}

// Takes `a` where the boolean `c` is true, and otherwise `b`. Both have the output's type.
extern "C" __global__ void select_elements(const Job job) {
  Items items(job);
  Words a, b, c;
  read_items(items, job.a, a);
  read_items(items, job.b, b);
  read_items(items, job.c, c);
  FOR_ITEMS a[item] = c[item] ? a[item] : b[item];
  write_items(job, items, a);
}

// Finds the items of `operand` at the indices `b` along the job's indexed axis. As in CuPy, any index wraps around.
__device__ inline void locate_indexed(const Job& job, const Items& items, const Operand& operand, Words& addresses) {
  Words indices;
  read_items(items, job.b, indices);
  items.locate(operand, addresses);
  FOR_ITEMS {
    i64 index = indices[item];
    if (indices[item] >= job.length) index = (index % job.length + job.length) % job.length;
    addresses[item] += index * job.stride;
  }
}

// Sets `out` to `a[b]`.
extern "C" __global__ void gather_elements(const Job job) {
  Items items(job);
  Words a;
  locate_indexed(job, items, job.a, a);
  read_words(job.a.type, a);
  write_items(job, items, a);
}

// Sets `out[b]` to `a`, which has the same type. For OP_ADD it adds `a` instead, and the type has 64 bits.
extern "C" __global__ void scatter_elements(const Job job) {
  Items items(job);
  Words a, addresses;
  read_items(items, job.a, a);
  locate_indexed(job, items, job.out, addresses);
  if (job.operation != OP_ADD) return write_words(job, addresses, a);
  FOR_ITEMS if (item_index(blockIdx.x, item) < job.size) atomicAdd((u64*)addresses[item], a[item]);
}

// Finds by bisection where each element of `b` belongs in the ascending `a`, which has the same type. NaN sorts last.
extern "C" __global__ void search_sorted(const Job job) {
  Items items(job);
  Words b, before = {};
  read_items(items, job.b, b);
  for (u64 step = (1ull << 63) >> __clzll(job.length | 1); step && job.length; step /= 2) {
    Words a;
    FOR_ITEMS a[item] = job.a.address + (min(before[item] + step, (u64)job.length) - 1) * job.stride;
    read_words(job.type, a);
    with_type(job.type, [&](auto zero) {
      using T = decltype(zero);
      auto precedes = [](T x, T y) { return x < y || (y != y && x == x); };
      FOR_ITEMS {
        T x = from_word<T>(a[item]), y = from_word<T>(b[item]);
        bool is_before = job.operation == OP_SEARCH_LEFT ? precedes(x, y) : !precedes(y, x);
        if (is_before && before[item] + step <= job.length) before[item] += step;
      }
    });
  }
  write_items(job, items, before);
}
