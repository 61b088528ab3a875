// Arithmetic of every width, on edge values and on ordinary ones.
#pragma once
#include "compare.h"
#include <random>
#include <type_traits>

template <class T> BOTH T least(T a, T b) { return a < b ? a : b; }
template <class T> BOTH T greatest(T a, T b) { return a > b ? a : b; }

struct Integers {
  template <class U> BOTH static void run(Record &record, U a, U b, U c) {
    using S = std::make_signed_t<U>;
    using Wide = std::common_type_t<U, unsigned>;
    constexpr int width = 8 * sizeof(U);
    S x = a, y = b, z = c, s;
    U u;
    int shift = b % width;
    INTEGER(U(a + b)), INTEGER(U(a - b)), INTEGER(U(Wide(a) * b)), INTEGER(U(Wide(a) * c + b)), INTEGER(U(a + b + c));
    INTEGER(U(a + 1000)), INTEGER(U(77 - a)), INTEGER(U(Wide(a) * 1234)), INTEGER(U(4 * a + c)), INTEGER(U((a ^ c) + b));
    INTEGER(b ? a / b : 0), INTEGER(b ? a % b : 0), INTEGER(y && y != -1 ? x / y : 0), INTEGER(y && y != -1 ? x % y : 0);
    INTEGER(a / 7), INTEGER(x / 10);
    INTEGER(a & b), INTEGER(a | b | c), INTEGER(U(~(a ^ b))), INTEGER(U(a & ~c)), INTEGER(U(b | ~c)), INTEGER(U(~(b & c)));
    INTEGER(U((a & b) | (~a & c))), INTEGER(U(Wide(a) << shift)), INTEGER(a >> shift), INTEGER(x >> shift);
    INTEGER(U(Wide(a) << shift | a >> (-shift & (width - 1)))), INTEGER(a >> 3 & 15), INTEGER(S(Wide(c) << 2) >> 5);
    INTEGER(least(a, b)), INTEGER(greatest(x, y)), INTEGER(least(least(x, z), y)), INTEGER(greatest(greatest(a, c), b));
    INTEGER(least<S>(greatest<S>(x, -5), 17)), INTEGER(U(x < 0 ? -a : a)), INTEGER(U(greatest(b, c) - least(b, c) + a));
    INTEGER(a < b), INTEGER(x <= y), INTEGER(a == c), INTEGER(x > z), INTEGER(b >= 200), INTEGER(z < -100);
    INTEGER(__builtin_add_overflow(a, b, &u) ? U(-1) : u), INTEGER(a > c ? a - c : 0);
    INTEGER(__builtin_sub_overflow(x, y, &s)), INTEGER(__builtin_mul_overflow(a, b, &u));
    INTEGER(__builtin_popcountll(a)), INTEGER(a ? __builtin_clzll(a) : -1), INTEGER(a ? __builtin_ctzll(a) : -1);
    INTEGER(__builtin_bitreverse32(a)), INTEGER(__builtin_bitreverse64(b)), INTEGER(__builtin_bswap32(a));
    INTEGER(int8_t(a)), INTEGER(int16_t(b)), INTEGER(uint8_t(Wide(a) >> 8) + uint16_t(Wide(b) >> 16));
    INTEGER(uint64_t(a) * b + c), INTEGER(int64_t(int(x)) * int(y) + int(z)), INTEGER(__uint128_t(a) * b >> 64);
    INTEGER(uint64_t(a & 0xffffff) * (b & 0xffffff)), INTEGER(int16_t(a) * int8_t(b) + int16_t(c));
    EXACT(float(a)), EXACT(float(x)), EXACT(double(a)), EXACT(double(x)), EXACT(float(uint8_t(Wide(c) >> 8)));
  }
};

struct Reals {
  template <class T> BOTH static void run(Record &record, T a, T b, T c) {
    int exponent = 0;
    EXACT(a + b), EXACT(a - b), EXACT(a * b), EXACT(a / b), EXACT(1 / a), EXACT(std::fma(a, b, c));
    EXACT(std::fma(a, T(3.25), c)), EXACT(std::fma(-a, std::fabs(b), T(100))), EXACT(-std::fabs(a) * 4);
    // Adding zero hides the sign of a zero, where compilers differ.
    EXACT(std::fmin(a, b) + 0), EXACT(std::fmax(std::fmax(a, b), c) + 0), EXACT(std::fmin(std::fmax(a * c, T(0)), T(1)) + 0);
    EXACT(std::floor(a)), EXACT(std::ceil(a)), EXACT(std::trunc(a)), EXACT(std::rint(a)), EXACT(std::round(a) + 0);
    EXACT(std::copysign(a, b)), EXACT(a < b ? -a : std::fabs(c)), EXACT(std::ldexp(a, -9)), EXACT(float(a));
    EXACT(std::frexp(a, &exponent)), INTEGER(std::isfinite(a) ? exponent : 0), EXACT(std::fmod(a, b));
    INTEGER(a < b), INTEGER(a <= b), INTEGER(a == b), INTEGER(a != c), INTEGER(!(a > c)), INTEGER(!(b >= c));
    INTEGER(std::isnan(a)), INTEGER(bool(std::isinf(a))), INTEGER(__builtin_isnormal(a)), INTEGER(std::signbit(a));
    INTEGER(std::fabs(a) < 2e9 ? int(a) : 0), INTEGER(a >= 0 && a < 4e9 ? unsigned(a) : 0);
    INTEGER(std::fabs(a) < 9e18 ? int64_t(a) : 0), INTEGER(a >= 0 && a < 1e19 ? uint64_t(a) : 0);
  }
};

struct MathLibrary {
  template <class T> BOTH static void run(Record &record, T a, T b, T) {
    Tolerance tolerance{8 * std::numeric_limits<T>::epsilon(), std::numeric_limits<T>::denorm_min()};
    NEAR(std::sqrt(a)), NEAR(std::cbrt(a)), NEAR(std::exp(a)), NEAR(std::log(a)), NEAR(std::pow(a, b));
    NEAR(std::sin(a)), NEAR(std::cos(b)), NEAR(std::atan2(a, b)), NEAR(std::tanh(a)), NEAR(std::erf(a));
  }
};

template <class T, int count> using Vector = T __attribute__((ext_vector_type(count)));

struct Halves {
  BOTH static void run(Record &record, float x, float y, float z) {
    using H = _Float16;
    H a = x, b = y, c = z;
    EXACT(a), EXACT(H(a + b)), EXACT(H(a - c)), EXACT(H(a * b)), EXACT(H(a / b)), EXACT(H(-a * H(0.5)));
    INTEGER(a < b), INTEGER(a != c), INTEGER(std::fabs(x) < 3e4 ? short(a) : 0), EXACT(H(bit_cast<short>(y)));
    EXACT(std::fma(float(a), float(b), z)), EXACT(H(std::floor(float(a))));
    Vector<H, 2> p{a, b}, q{c, a}, sum = p + q.yx, product = p * -q;
    EXACT(sum.x), EXACT(sum.y), EXACT(product.x), EXACT(product.y);
    Vector<float, 2> r{x, y}, s{z, x}, mixed = (r + s.yx) * -s + 1.0f;
    EXACT(mixed.x), EXACT(mixed.y);
  }
};

struct Packed {
  BOTH static void run(Record &record, unsigned a, unsigned b, unsigned c) {
    using Shorts = Vector<uint16_t, 2>;
    auto p = bit_cast<Shorts>(a), q = bit_cast<Shorts>(b), r = bit_cast<Shorts>(c);
    auto signs = bit_cast<Vector<int16_t, 2>>(a);
    INTEGER(bit_cast<unsigned>(p + q.yx)), INTEGER(bit_cast<unsigned>(p * q - r)), INTEGER(bit_cast<unsigned>(p - 3));
    INTEGER(bit_cast<unsigned>(p << (q & 15))), INTEGER(bit_cast<unsigned>(signs >> 3));
    INTEGER(bit_cast<unsigned>(__builtin_elementwise_max(p, r)));
    auto x = bit_cast<Vector<uint8_t, 4>>(a), y = bit_cast<Vector<uint8_t, 4>>(b);
    auto v = bit_cast<Vector<int8_t, 4>>(a), w = bit_cast<Vector<int8_t, 4>>(c);
    INTEGER(bit_cast<unsigned>(x + y.wzyx)), INTEGER(bit_cast<unsigned>(x * y)), INTEGER(bit_cast<unsigned>(v >> 2));
    INTEGER(c + x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w), INTEGER(v.x * w.x + v.y * w.y + v.z * w.z + v.w * w.w);
  }
};

// Compilers fold swaps, negations and constants into these instructions.
struct DotProducts {
  using Halves = Vector<_Float16, 2>;
  using Shorts = Vector<short, 2>;
  __device__ static float clamped_dot(Halves a, Halves b, float c) { return __builtin_amdgcn_fdot2(a, b, c, true); }
  __device__ static float dot(Halves a, Halves b, float c) { return __builtin_amdgcn_fdot2(a, b, c, false); }
  __device__ static int clamped_dot(Shorts a, Shorts b, int c) { return __builtin_amdgcn_sdot2(a, b, c, true); }
  __host__ static float dot(Halves a, Halves b, float c) { return float(a.x) * float(b.x) + float(a.y) * float(b.y) + c; }
  __host__ static float clamped_dot(Halves a, Halves b, float c) { return least(greatest(dot(a, b, c), 0.f), 1.f); }
  __host__ static int clamped_dot(Shorts a, Shorts b, int c) {
    return least<int64_t>(greatest<int64_t>(int64_t(c) + a.x * b.x + a.y * b.y, INT32_MIN), INT32_MAX);
  }

  BOTH static void run(Record &record, unsigned a, unsigned b, unsigned c) {
    auto sixteenths = [](unsigned n) { return _Float16((int(n % 16) - 7.5f) / 16); };
    Halves p{sixteenths(a), sixteenths(b)}, q{sixteenths(c), sixteenths(a >> 4)};
    auto r = bit_cast<Shorts>(a), s = bit_cast<Shorts>(b);
    // Only the clamped forms get constants, as clang 15 encodes those of the others wrongly.
    EXACT(dot(p, q, c % 5)), EXACT(clamped_dot(p.yx, -q, 0.5f)), EXACT(clamped_dot(p, Halves(2), 0.5f));
    INTEGER(clamped_dot(r, s.yx, c)), INTEGER(clamped_dot(r, Shorts(3), c));
  }
};

// Private arrays, calls and divergent control flow.
struct Control {
  BOTH __attribute__((noinline)) static unsigned fibonacci(unsigned n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
  BOTH __attribute__((noinline)) static unsigned twice(unsigned n) { return 2 * n; }
  template <class T> BOTH __attribute__((noinline)) static void fill(T *items, int count, unsigned seed) {
    for (int i = 0; i < count; i++) items[i] = seed = seed * 1664525 + 1013904223;
  }

  BOTH static void run(Record &record, unsigned a, unsigned b, unsigned c) {
    int8_t bytes[23];
    int16_t shorts[9];
    uint64_t longs[11];
    fill(bytes, 23, a), fill(shorts, 9, b), fill(longs, 11, c);
    bytes[c % 23] = shorts[a % 9];
    INTEGER(bytes[b % 23]), INTEGER(shorts[c % 9]), INTEGER(longs[a % 11]);
    Vector<unsigned, 16> registers = a;
    registers[b % 16] = c, registers[c % 16] += b;
    INTEGER(registers[a % 16]), INTEGER(fibonacci(a % 7)), INTEGER((b & 1 ? twice : fibonacci)(c % 5));
    unsigned steps = 0;
    for (unsigned n = a % 27 + 1; n != 1 && steps < b % 40; steps++) n = n & 1 ? 3 * n + 1 : n / 2;
    INTEGER(steps);
  }
};

template <class U> std::vector<U> integers() {
  U top = U(1) << (8 * sizeof(U) - 1);
  std::vector<U> values{0, 1, 2, 7, 31, 200, U(-1), U(-2), U(-101), top, U(top - 1), U(0xffffff), U(0x80000000)};
  std::mt19937_64 random;
  while (values.size() < 20) values.push_back(random() >> values.size() % 3 * 20);
  return values;
}

template <class T> std::vector<T> reals() {
  using Limits = std::numeric_limits<T>;
  return {0,    -0.0,   1,     -1,      0.5,  2.5, -3.5,          0.1,           -0.7,         1.0009766,
          3.14, 17.125, -40.3, 65519.0, 3e-6, 3e9, -7.7e15,       1e30,          Limits::min(), Limits::max(),
          Limits::denorm_min(), Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()};
}

inline void check_arithmetic() {
  compare<Integers>(integers<uint8_t>());
  compare<Integers>(integers<uint16_t>());
  compare<Integers>(integers<uint32_t>());
  compare<Integers>(integers<uint64_t>());
  compare<Integers, true>(integers<uint32_t>());
  compare<Integers, true>(integers<uint64_t>());
  compare<Reals>(reals<float>());
  compare<Reals>(reals<double>());
  compare<MathLibrary>(reals<float>());
  compare<MathLibrary>(reals<double>());
  compare<Halves>(reals<float>());
  compare<Packed>(integers<uint32_t>());
  compare<DotProducts>(integers<uint32_t>());
  compare<Control>(integers<uint32_t>());
  compare<Control, true>(integers<uint32_t>());
}
