// The operations from which predicates are composed, on W lanes at a time.
// A number is a Vector<T, W>, and a truth value is an integer with one bit a lane.
// Half and bfloat16 values are held as float, and rounded after each operation.
#ifndef NZPASS_LANES_H
#define NZPASS_LANES_H

#ifndef NZPASS_PLAIN
#include <ATen/cpu/vec/vec.h>
#endif

namespace nzpass {

template <class T, int W>
NZPASS_INLINE Vector<T, W> splat(T value) {
  return value - Vector<T, W>{};  // unlike adding zero, this keeps the sign of -0.0
}

// Integers wrap round, as in eager, which C++ promises only for unsigned types.
template <class V, class T = Lane<V>>
using Wrapping = Vector<
    typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::decay<T>>::type,
    kWidth<V>>;

#define NZPASS_ARITHMETIC(name, op)               \
  template <class V>                              \
  NZPASS_INLINE V name(V a, V b) {                \
    return (V)((Wrapping<V>)a op (Wrapping<V>)b); \
  }
NZPASS_ARITHMETIC(add, +)
NZPASS_ARITHMETIC(sub, -)
NZPASS_ARITHMETIC(mul, *)
NZPASS_ARITHMETIC(div, /)
NZPASS_ARITHMETIC(bitwise_and, &)
NZPASS_ARITHMETIC(bitwise_or, |)
NZPASS_ARITHMETIC(bitwise_xor, ^)

NZPASS_INLINE uint64_t bitwise_and(uint64_t a, uint64_t b) { return a & b; }
NZPASS_INLINE uint64_t bitwise_or(uint64_t a, uint64_t b) { return a | b; }
NZPASS_INLINE uint64_t bitwise_xor(uint64_t a, uint64_t b) { return a ^ b; }

template <int W>
NZPASS_INLINE uint64_t logical_not(uint64_t a) {
  return a ^ ~uint64_t{0} >> (kWord - W);
}

template <class V>
NZPASS_INLINE V neg(V a) {
  return (V)(-(Wrapping<V>)a);
}

template <class V>
NZPASS_INLINE V abs(V a) {
  if constexpr (std::is_floating_point_v<Lane<V>>) {
    using Bits = decltype(a < a);
    return (V)((Bits)a & ~(Bits)splat<Lane<V>, kWidth<V>>(-0.0));
  } else {
    return a < 0 ? neg(a) : a;
  }
}

// The divisor is a positive integer.
template <class V>
NZPASS_INLINE V remainder(V a, V b) {
  return a % b < 0 ? a % b + b : a % b;
}

#ifndef NZPASS_PLAIN
// ATen's own vector functions, which Inductor's kernels call too.
#define NZPASS_FUNCTION(name, value)                            \
  template <class V>                                            \
  NZPASS_INLINE V name(V a) {                                   \
    using Aten = at::vec::Vectorized<Lane<V>>;                  \
    const Aten x = Aten::loadu(&a, kWidth<V>), result = value;  \
    result.store(&a, kWidth<V>);                                \
    return a;                                                   \
  }
NZPASS_FUNCTION(sqrt, x.sqrt())
NZPASS_FUNCTION(exp, x.exp())
NZPASS_FUNCTION(log, x.log())
NZPASS_FUNCTION(sin, x.sin())
NZPASS_FUNCTION(cos, x.cos())
NZPASS_FUNCTION(tanh, x.tanh())
NZPASS_FUNCTION(expm1, x.expm1())
NZPASS_FUNCTION(erf, x.erf())
NZPASS_FUNCTION(sigmoid, (Aten(1) + x.neg().exp()).reciprocal())

template <class V>
NZPASS_INLINE V pow(V a, V b) {
  using Aten = at::vec::Vectorized<Lane<V>>;
  Aten::loadu(&a, kWidth<V>).pow(Aten::loadu(&b, kWidth<V>)).store(&a, kWidth<V>);
  return a;
}
#endif

// There are at most 16 lanes.
template <class V>
NZPASS_INLINE V where(uint64_t bits, V a, V b) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof a == 64 && kWidth<V> == 16) return (V)_mm512_mask_mov_epi32((__m512i)b, bits, (__m512i)a);
  if constexpr (sizeof a == 64 && kWidth<V> == 8) return (V)_mm512_mask_mov_epi64((__m512i)b, bits, (__m512i)a);
#endif
  static constexpr int32_t lanes[16] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  const auto chosen = (read<Vector<int32_t, kWidth<V>>>(lanes) & int32_t(bits)) != 0;
  return cast<Lane<decltype(a < b)>>(chosen) ? a : b;
}

template <int W, class T>
NZPASS_INLINE auto load(const T* from) {
  return read<Vector<T, W>>(from);
}

// Any byte but zero is true.
template <int W>
NZPASS_INLINE uint64_t load(const bool* from) {
  return ne(read<Vector<uint8_t, W>>(from), Vector<uint8_t, W>{});
}

template <int W>
NZPASS_INLINE Vector<float, W> load(const at::BFloat16* from) {
  return (Vector<float, W>)(cast<uint32_t>(read<Vector<uint16_t, W>>(from)) << 16);
}

#ifndef NZPASS_PLAIN
template <int W>
NZPASS_INLINE Vector<float, W> load(const at::Half* from) {
#if defined(CPU_CAPABILITY_AVX512)
  const auto halves = resize<__m256i>(read<Vector<uint16_t, W>>(from));
  return resize<Vector<float, W>>(_mm512_cvtph_ps(halves));
#elif defined(CPU_CAPABILITY_AVX2)
  const auto halves = resize<__m128i>(read<Vector<uint16_t, W>>(from));
  return resize<Vector<float, W>>(_mm256_cvtph_ps(halves));
#else
  Vector<float, W> floats = {};
  for (int i = 0; i < W; ++i) floats[i] = from[i];
  return floats;
#endif
}
#endif

template <class T, class V>
NZPASS_INLINE void store(T* to, V values) {
  if constexpr (std::is_same_v<T, Lane<V>>) {
    write(to, values);
  } else if constexpr (std::is_same_v<T, at::BFloat16>) {  // already rounded
    write(to, cast<uint16_t>((Vector<uint32_t, kWidth<V>>)values >> 16));
  } else {
#if defined(CPU_CAPABILITY_AVX512)
    const auto halves = _mm512_cvtps_ph(resize<__m512>(values), _MM_FROUND_TO_NEAREST_INT);
    write(to, resize<Vector<uint16_t, kWidth<V>>>(halves));
#else
    for (int i = 0; i < kWidth<V>; ++i) to[i] = values[i];
#endif
  }
}

// An operand with the same value everywhere.
template <class Lanes>
struct Uniform {
  static constexpr int64_t kBytes = 0;
  Lanes lanes;

  void reserve(int64_t) {}
  bool flat() const { return true; }
  NZPASS_INLINE Uniform whole() const { return *this; }
  NZPASS_INLINE Uniform fetch(int64_t, int64_t) const { return *this; }
  template <class... Step>
  NZPASS_INLINE Uniform move(const Step&...) const { return *this; }
  NZPASS_INLINE Uniform operator+(int64_t) const { return *this; }
};

template <int W, class T>
auto uniform(const T* data, int64_t length) {
  T copies[W] = {};
  for (int i = 0; i < W && length > 0; ++i) std::memcpy(copies + i, data, sizeof(T));
  auto lanes = load<W>(static_cast<const T*>(copies));
  return Uniform<decltype(lanes)>{lanes};
}

template <int W, class Lanes>
NZPASS_INLINE Lanes load(Uniform<Lanes> operand) {
  return operand.lanes;
}

template <class V>
NZPASS_INLINE V round_to_bfloat16(V a) {
  const auto bits = (Vector<uint32_t, kWidth<V>>)a;
  return (V)(a == a ? (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000 : bits);
}

#ifndef NZPASS_PLAIN
template <class V>
NZPASS_INLINE V round_to_float16(V a) {
#if defined(CPU_CAPABILITY_AVX512)
  return resize<V>(_mm512_cvtph_ps(_mm512_cvtps_ph(resize<__m512>(a), _MM_FROUND_TO_NEAREST_INT)));
#elif defined(CPU_CAPABILITY_AVX2)
  return resize<V>(_mm256_cvtph_ps(_mm256_cvtps_ph(resize<__m256>(a), _MM_FROUND_TO_NEAREST_INT)));
#else
  for (int i = 0; i < kWidth<V>; ++i) a[i] = at::Half(a[i]);
  return a;
#endif
}
#endif

}  // namespace nzpass
#endif
