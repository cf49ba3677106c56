// Reads and writes the elements of arrays whose types and strides are arguments. arrays/jobs.py writes the `Job`.
//
// A thread takes ARRAY_ITEMS elements, and holds each as a 64-bit word: an integer extended by its sign, or a float's
// bits. All threads take the same branches, and those stand outside the loops over the items.

struct Operand {
  u64 address;  // or the value, as a word, if `type` is TYPE_CONSTANT
  i64 type;
  i64 strides[3];  // in bytes, the outermost first. They are 0 along an axis that is broadcast
};

struct Job {
  i64 operation;
  i64 type;  // to which the inputs are converted
  i64 size, middle_extent, inner_extent;
  i64 length, stride;  // of the axis that is indexed or searched
  Operand out, a, b, c;
};

using Words = u64[ARRAY_ITEMS];

#define FOR_ITEMS _Pragma("unroll") for (int item = 0; item < ARRAY_ITEMS; item++)

// Returns the index of one of this thread's items in a tile. Neighbouring threads take neighbouring elements.
__device__ inline i64 item_index(i64 tile, int item) { return (tile * ARRAY_ITEMS + item) * blockDim.x + threadIdx.x; }

// The coordinates of a thread's items. Those past the end repeat the last element, so that reading them is safe.
struct Items {
  u64 outer[ARRAY_ITEMS], middle[ARRAY_ITEMS], inner[ARRAY_ITEMS];
  bool is_flat;

  __device__ explicit Items(const Job& job) : is_flat(job.inner_extent == job.size) {
    FOR_ITEMS inner[item] = min(item_index(blockIdx.x, item), job.size - 1);
    if (is_flat) return;
    FOR_ITEMS {
      u64 row = inner[item] / job.inner_extent;
      inner[item] -= row * job.inner_extent;
      outer[item] = row < job.middle_extent ? 0 : row / job.middle_extent;
      middle[item] = row - outer[item] * job.middle_extent;
    }
  }

  __device__ void locate(const Operand& operand, Words& addresses) const {
    FOR_ITEMS addresses[item] = operand.address + inner[item] * operand.strides[2];
    if (!is_flat) FOR_ITEMS addresses[item] += outer[item] * operand.strides[0] + middle[item] * operand.strides[1];
  }
};

template <class T>
__device__ inline T from_word(u64 word) {
  return word;
}
template <>
__device__ inline float from_word(u64 word) {
  return __uint_as_float(word);
}
template <>
__device__ inline double from_word(u64 word) {
  return __longlong_as_double(word);
}

template <class T>
__device__ inline u64 to_word(T value) {
  return value;
}
__device__ inline u64 to_word(float value) { return __float_as_uint(value); }
__device__ inline u64 to_word(double value) { return __double_as_longlong(value); }

// Calls `work` with a value of the C type in which elements of `type` are computed.
template <class Work>
__device__ __forceinline__ void with_type(int type, Work work) {
  if (type <= TYPE_UINT64) work(u64());
  else if (type <= TYPE_INT64) work(i64());
  else if (type == TYPE_FLOAT32) work(float());
  else work(double());
}

// Replaces each address by the element that is there.
__device__ inline void read_words(int type, Words& words) {
  if (type == TYPE_INT64 || type == TYPE_UINT64 || type == TYPE_FLOAT64) FOR_ITEMS words[item] = *(u64*)words[item];
  else if (type == TYPE_UINT32 || type == TYPE_FLOAT32) FOR_ITEMS words[item] = *(u32*)words[item];
  else if (type == TYPE_INT32) FOR_ITEMS words[item] = *(int*)words[item];
  else if (type <= TYPE_UINT8) FOR_ITEMS words[item] = *(u8*)words[item];
  else if (type == TYPE_INT8) FOR_ITEMS words[item] = *(signed char*)words[item];
  else if (type == TYPE_UINT16) FOR_ITEMS words[item] = *(unsigned short*)words[item];
  else if (type == TYPE_INT16) FOR_ITEMS words[item] = *(short*)words[item];
}

// Converts as a cast in C does. An integer keeps its high bits until it is written.
__device__ inline void convert_words(int from, int to, Words& words) {
  if (from == to || from == TYPE_CONSTANT) return;
  with_type(from, [&](auto zero) {
    using T = decltype(zero);
    if (to == TYPE_FLOAT64) FOR_ITEMS words[item] = to_word((double)from_word<T>(words[item]));
    else if (to == TYPE_FLOAT32) FOR_ITEMS words[item] = to_word((float)from_word<T>(words[item]));
    else if (to == TYPE_BOOL) FOR_ITEMS words[item] = from_word<T>(words[item]) != 0;
    else if (to == TYPE_UINT64) FOR_ITEMS words[item] = (u64)from_word<T>(words[item]);
    else FOR_ITEMS words[item] = (i64)from_word<T>(words[item]);
  });
}

// Reads this thread's items of an operand. A constant has strides of 0, so its "addresses" are its value.
__device__ inline void read_items(const Items& items, const Operand& operand, Words& words) {
  items.locate(operand, words);
  read_words(operand.type, words);
}

// Writes those of this thread's items that exist.
__device__ inline void write_words(const Job& job, const Words& addresses, const Words& words) {
  auto write = [&](auto zero) {
    using T = decltype(zero);
    FOR_ITEMS if (item_index(blockIdx.x, item) < job.size) *(T*)addresses[item] = words[item];
  };
  int type = job.out.type;
  if (type == TYPE_INT64 || type == TYPE_UINT64 || type == TYPE_FLOAT64) write(u64());
  else if (type == TYPE_INT32 || type == TYPE_UINT32 || type == TYPE_FLOAT32) write(u32());
  else if (type == TYPE_BOOL) write(bool());
  else if (type == TYPE_INT8 || type == TYPE_UINT8) write(u8());
  else write(short());
}

__device__ inline void write_items(const Job& job, const Items& items, const Words& words) {
  Words addresses;
  items.locate(job.out, addresses);
  write_words(job, addresses, words);
}

// As in NumPy, `maximum` and `minimum` give NaN if either value is NaN.
template <class T>
__device__ inline T maximum(T a, T b) {
  return a != a ? a : b != b ? b : max(a, b);
}

template <class T>
__device__ inline T minimum(T a, T b) {
  return a != a ? a : b != b ? b : min(a, b);
}
