// Reads Arrow columns that have been copied to the GPU as they are: converts them to features, and counts their values.
// The results are those of features/values/columns.py on the host, bit for bit. There is no CPU twin.
//
// A column has `width` values in each row, row after row. A thread takes one row, and blockIdx.y divides the slots.
// `kept` is a mask of the rows that count, or null for all rows.

#define COLUMN const u8 *values, const u8 *valid, i64 kind, i64 bytes, i64 scale, i64 width
#define THE_COLUMN (Column{values, valid, kind, bytes, scale})

constexpr double WHOLE_IN_DOUBLE = 9007199254740992.0;
constexpr u32 MISSING_BITS = 0x7fc00000;

// An unsigned 128-bit integer.
struct Wide {
  u64 high, low;

  __device__ Wide operator+(Wide other) const { return {high + other.high + (low + other.low < low), low + other.low}; }
  __device__ Wide operator-(Wide other) const { return {high - other.high - (low < other.low), low - other.low}; }
  __device__ bool operator<(Wide other) const { return high < other.high || (high == other.high && low < other.low); }
  __device__ int bits() const { return high ? 128 - __clzll(high) : 64 - __clzll(low); }

  __device__ Wide operator<<(int shift) const {
    if (shift >= 64) return {low << (shift - 64), 0};
    return shift ? Wide{high << shift | low >> (64 - shift), low << shift} : *this;
  }
};

// Returns 10 to a power of at most 22, which is exact.
__device__ inline double power_of_ten(int exponent) {
  double power = 1;
  for (int digit = 0; digit < exponent; digit++) power *= 10;
  return power;
}

// Returns the double nearest to `whole` / 10 ^ `scale`. Both must be below 2 ^ 127.
__device__ __noinline__ double divide_by_power_of_ten(Wide whole, int scale) {
  if (whole.bits() <= 53 && scale <= 22) return (double)whole.low / power_of_ten(scale);
  if (!whole.bits()) return 0;
  Wide divisor = {0, 1};
  for (int digit = 0; digit < scale; digit++) divisor = (divisor << 3) + (divisor << 1);
  // Long division gives 59 or 60 bits. The last one tells whether anything remains, so converting them rounds correctly.
  int exponent = whole.bits() - divisor.bits();
  if (exponent > 0) divisor = divisor << exponent;
  else whole = whole << -exponent;
  u64 quotient = 0;
  for (int bit = 0; bit < 60; bit++) {
    bool fits = !(whole < divisor);
    quotient = quotient << 1 | fits;
    whole = (fits ? whole - divisor : whole) << 1;
  }
  return ldexp((double)(quotient | (whole.bits() > 0)), exponent - 59);
}

__device__ inline bool read_bit(const u8* bits, i64 at) { return (bits[at >> 3] >> (at & 7)) & 1; }

struct Column {
  const u8 *values, *valid;  // `valid` is Arrow's bitmap, or null if no value is null
  i64 kind, bytes, scale;    // as in `DeviceColumn`

  __device__ bool has(i64 at) const { return !valid || read_bit(valid, at); }
  __device__ bool is_float32() const { return kind == FLOATS && bytes == 4; }

  // Reads a whole number of up to 64 bits. An unsigned one keeps its bits.
  __device__ i64 integer(i64 at) const {
    if (kind == BOOLEANS) return read_bit(values, at);
    if (bytes == 8) return ((const i64*)values)[at];
    i64 whole = bytes == 4 ? ((const int*)values)[at] : bytes == 2 ? ((const short*)values)[at] : (signed char)values[at];
    return kind == UNSIGNED ? whole & ((1ll << 8 * bytes) - 1) : whole;
  }

  __device__ double decimal(i64 at) const {
    i64 low = bytes == 16 ? ((const i64*)values)[2 * at] : integer(at);
    i64 high = bytes == 16 ? ((const i64*)values)[2 * at + 1] : low >> 63;
    Wide whole = {(u64)high, (u64)low};
    double size = divide_by_power_of_ten(high < 0 ? Wide{0, 0} - whole : whole, scale);
    return high < 0 ? -size : size;
  }

  // Splits a timestamp into seconds and ticks, so that one instant rounds the same way in every unit.
  __device__ double timestamp(i64 at, i64& seconds, i64& ticks) const {
    i64 per_second = (i64)power_of_ten(scale);
    seconds = integer(at) / per_second, ticks = integer(at) % per_second;
    if (ticks < 0) seconds -= 1, ticks += per_second;
    return (double)seconds + (double)ticks / (double)per_second;
  }

  // Returns the nearest double, or NaN for null.
  __device__ double number(i64 at) const {
    i64 seconds, ticks;
    if (!has(at)) return __longlong_as_double(0x7ff8000000000000);
    if (kind == FLOATS) return bytes == 8 ? ((const double*)values)[at] : exact_widen(((const float*)values)[at]);
    if (kind == DECIMALS) return decimal(at);
    if (kind == TIMESTAMPS) return timestamp(at, seconds, ticks);
    return kind == UNSIGNED ? (double)(u64)integer(at) : (double)integer(at);
  }

  // Tells whether a value may have digits that even its double, `nearest`, lacks.
  __device__ bool has_remainder(i64 at, double nearest) const {
    if (kind != TIMESTAMPS) return kind != FLOATS && fabs(nearest) >= WHOLE_IN_DOUBLE;
    if (scale < 9) return false;
    i64 seconds, ticks;
    timestamp(at, seconds, ticks);
    return (double)ticks != 1000 * rint((nearest - (double)seconds) * 1e6);
  }

  // Writes a key that sorts as the value does, and returns false if the value is missing.
  __device__ bool read_key(i64 at, bool is_integer, i64& key) const {
    if (is_integer) return key = integer(at), has(at);
    double value = number(at);
    key = value == 0 ? 0 : __double_as_longlong(value);
    key ^= (key >> 63) & 0x7fffffffffffffff;
    return value == value;
  }
};

// Returns how many of the ascending `items` are at most `wanted`.
template <typename Item>
__device__ inline i64 count_up_to(const Item* items, i64 count, Item wanted) {
  i64 first = 0;
  while (count) {
    i64 half = count >> 1;
    if (items[first + half] <= wanted) first += half + 1, count -= half + 1;
    else count = half;
  }
  return first;
}

// Sets findings[0] if float32 lacks any of the `count` values, and findings[1] if a double may.
extern "C" __global__ void examine_column(COLUMN, i64 count, u8* findings) {
  i64 at = first_thread_item();
  if (at >= count) return;
  double value = THE_COLUMN.number(at);
  if (value != value) return;
  bool has_remainder = THE_COLUMN.has_remainder(at, value);
  if ((has_remainder || exact_widen(exact_narrow(value)) != value) && !findings[0]) findings[0] = 1;
  if (has_remainder && !findings[1]) findings[1] = 1;
}

// `floats` has the shape (width, rows).
extern "C" __global__ void write_numbers(COLUMN, i64 rows, u32* floats) {
  i64 row = first_thread_item();
  if (row >= rows) return;
  Column column = THE_COLUMN;
  for (i64 slot = blockIdx.y; slot < width; slot += gridDim.y) {
    i64 at = row * width + slot;
    u32 bits = MISSING_BITS;
    if (column.has(at))
      bits = column.is_float32() ? ((const u32*)values)[at] : __float_as_uint(exact_narrow(column.number(at)));
    floats[slot * rows + row] = bits;
  }
}

// Writes the number of ascending `borders` that each value of one slot has reached, less `below_zero`.
extern "C" __global__ void write_ranks(COLUMN, i64 slot, i64 rows, const double* borders, i64 count, i64 below_zero,
                                       float* ranks) {
  i64 row = first_thread_item();
  if (row >= rows) return;
  double value = THE_COLUMN.number(row * width + slot);
  ranks[row] = value == value ? (float)(count_up_to(borders, count, value) - below_zero) : __uint_as_float(MISSING_BITS);
}

// Writes each integer's position in the ascending `table`, or `count` if it is not there.
extern "C" __global__ void write_codes(COLUMN, i64 rows, const i64* table, i64 count, float* codes) {
  i64 row = first_thread_item(), key;
  if (row >= rows) return;
  codes[row] = __uint_as_float(MISSING_BITS);
  if (!THE_COLUMN.read_key(row, true, key)) return;
  i64 code = count_up_to(table, count, key) - 1;
  codes[row] = (float)(code >= 0 && table[code] == key ? code : count);
}

extern "C" __global__ void write_entries(const int* indices, i64 rows, const u32* entries, u32* floats) {
  i64 row = first_thread_item();
  if (row < rows) floats[row] = entries[indices[row]];
}

// The lanes that have one index add to its count once, since a few values often fill most rows.
extern "C" __global__ void count_indices(const int* indices, i64 rows, const u8* kept, u64* counts) {
  i64 row = first_thread_item();
  int index = row < rows && (!kept || kept[row]) ? indices[row] : -1;
  u32 lanes = __match_any_sync(ALL_LANES, index);
  if (index >= 0 && __ffs(lanes) - 1 == (threadIdx.x & 31)) atomicAdd(counts + index, (u64)__popc(lanes));
}

// `doubles` has the shape (count, width).
extern "C" __global__ void gather_doubles(COLUMN, const i64* chosen, i64 count, double* doubles) {
  i64 item = first_thread_item();
  if (item < count * width) doubles[item] = THE_COLUMN.number(chosen[item / width] * width + item % width);
}

// Appends the keys of one slot to the `used` ones in `keys`, in no particular order.
extern "C" __global__ void collect_keys(COLUMN, i64 slot, i64 rows, const u8* kept, i64 is_integer, i64* keys,
                                        u64* used) {
  i64 row = first_thread_item(), key;
  if (row < rows && (!kept || kept[row]) && THE_COLUMN.read_key(row * width + slot, is_integer, key))
    keys[atomicAdd(used, 1ull)] = key;
}

// Appends the position at which each run of equal keys starts, in no particular order.
extern "C" __global__ void collect_run_starts(const i64* keys, i64 count, i64* starts, u64* used) {
  i64 at = first_thread_item();
  if (at < count && (!at || keys[at] != keys[at - 1])) starts[atomicAdd(used, 1ull)] = at;
}

extern "C" __global__ void describe_key_runs(const i64* keys, i64 count, const i64* starts, i64 runs, i64* distinct,
                                             i64* lengths) {
  i64 run = first_thread_item();
  if (run >= runs) return;
  distinct[run] = keys[starts[run]];
  lengths[run] = (run + 1 < runs ? starts[run + 1] : count) - starts[run];
}

// Adds each row's weight to the sum of its key, which must be among the ascending `distinct` ones.
extern "C" __global__ void weigh_keys(COLUMN, i64 slot, i64 rows, const u8* kept, i64 is_integer, const u64* weights,
                                      const i64* distinct, i64 runs, u64* sums) {
  i64 row = first_thread_item(), key;
  if (row < rows && (!kept || kept[row]) && THE_COLUMN.read_key(row * width + slot, is_integer, key))
    atomicAdd(sums + count_up_to(distinct, runs, key) - 1, weights[row]);
}
