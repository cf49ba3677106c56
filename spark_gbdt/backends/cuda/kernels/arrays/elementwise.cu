// Computes one operation on the elements of up to three operands, as the NumPy function of that name does. Like
// CuPy's kernels, it takes float32 subnormals for 0. A block takes one tile of the output.

// Sets each item of `a` to an expression of `x` and `y`, its values in `a` and `b`.
#define COMPUTE(operation, ...)                                                 \
  case operation:                                                               \
    FOR_ITEMS {                                                                 \
      [[maybe_unused]] T x = from_word<T>(a[item]), y = from_word<T>(b[item]); \
      a[item] = to_word(__VA_ARGS__);                                           \
    }                                                                           \
    break;

// Computes the operations that depend on how values are ordered. `c` is the upper bound of a clip.
template <class T>
__device__ inline void compare(int operation, Words& a, const Words& b, const Words& c) {
  switch (operation) {
    COMPUTE(OP_EQUAL, x == y)
    COMPUTE(OP_NOT_EQUAL, x != y)
    COMPUTE(OP_LESS, x < y)
    COMPUTE(OP_LESS_EQUAL, x <= y)
    COMPUTE(OP_GREATER, x > y)
    COMPUTE(OP_GREATER_EQUAL, x >= y)
    COMPUTE(OP_MAXIMUM, maximum(x, y))
    COMPUTE(OP_MINIMUM, minimum(x, y))
    COMPUTE(OP_FMAX, max(x, y))
    COMPUTE(OP_FMIN, min(x, y))
    COMPUTE(OP_CLIP, (x < y ? y : x) > from_word<T>(c[item]) ? from_word<T>(c[item]) : x < y ? y : x)
  }
}

template <class T>
__device__ inline void compute_floats(int operation, Words& a, const Words& b) {
  switch (operation) {
    COMPUTE(OP_ADD, x + y)
    COMPUTE(OP_SUBTRACT, x - y)
    COMPUTE(OP_MULTIPLY, x * y)
    COMPUTE(OP_DIVIDE, x / y)
    COMPUTE(OP_NEGATIVE, -x)
    COMPUTE(OP_ABSOLUTE, fabs(x))
    COMPUTE(OP_RINT, rint(x))
    COMPUTE(OP_FLOOR, floor(x))
    COMPUTE(OP_CEIL, ceil(x))
    COMPUTE(OP_ISNAN, x != x)
    COMPUTE(OP_ISFINITE, x - x == 0)
  }
}

// Returns the quotient rounded down, or the remainder that goes with it. Both are 0 if the divisor is.
__device__ __noinline__ u64 divide_integers(u64 x, u64 y, bool is_signed, bool gives_remainder) {
  if (!y) return 0;
  bool is_x_negative = is_signed && (i64)x < 0, is_y_negative = is_signed && (i64)y < 0;
  u64 dividend = is_x_negative ? -x : x, divisor = is_y_negative ? -y : y, quotient = dividend / divisor;
  if (is_x_negative != is_y_negative) quotient = -quotient - (quotient * divisor != dividend);
  return gives_remainder ? x - quotient * y : quotient;
}

__device__ inline void compute_integers(int operation, int type, Words& a, const Words& b) {
  using T = u64;
  bool is_signed = type > TYPE_UINT64;
  switch (operation) {
    COMPUTE(OP_ADD, x + y)
    COMPUTE(OP_SUBTRACT, x - y)
    COMPUTE(OP_MULTIPLY, x * y)
    COMPUTE(OP_NEGATIVE, -x)
    COMPUTE(OP_ABSOLUTE, is_signed && (i64)x < 0 ? -x : x)
    COMPUTE(OP_BITWISE_AND, x & y)
    COMPUTE(OP_BITWISE_OR, x | y)
    COMPUTE(OP_BITWISE_XOR, x ^ y)
    COMPUTE(OP_INVERT, type == TYPE_BOOL ? !x : ~x)
    COMPUTE(OP_LEFT_SHIFT, y < 64 ? x << y : 0)
    COMPUTE(OP_RIGHT_SHIFT, is_signed ? (u64)((i64)x >> min(y, 63ull)) : y < 64 ? x >> y : 0)
    COMPUTE(OP_MIX, mixed(x))
    COMPUTE(OP_FLOOR_DIVIDE, divide_integers(x, y, is_signed, false))
    COMPUTE(OP_REMAINDER, divide_integers(x, y, is_signed, true))
  }
}

// Computes a ufunc of `a` and `b`, hashes `a`, or clips it to `b` and the constant `c`.
extern "C" __global__ void compute_elements(const Job job) {
  Items items(job);
  Words a, b, c;
  read_items(items, job.a, a);
  read_items(items, job.b, b);
  convert_words(job.a.type, job.type, a);
  convert_words(job.b.type, job.type, b);
  FOR_ITEMS c[item] = job.c.address;
  with_type(job.type, [&](auto zero) { compare<decltype(zero)>(job.operation, a, b, c); });
  if (job.type == TYPE_FLOAT64) compute_floats<double>(job.operation, a, b);
  else if (job.type == TYPE_FLOAT32) compute_floats<float>(job.operation, a, b);
  else compute_integers(job.operation, job.type, a, b);
  write_items(job, items, a);
}
