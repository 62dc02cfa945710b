// Arithmetic on 64 values at once, from which predicates are composed.
// A number is a Lanes<T>; a truth value is a uint64_t with one bit a lane.
// Half and bfloat16 values are held as float, and rounded after each operation.
#ifndef NZPASS_LANES_H
#define NZPASS_LANES_H

#include <ATen/cpu/vec/vec.h>

namespace nzpass {

template <class T>
struct Lanes {
  static constexpr int kWidth = kVectorBytes / sizeof(T);
  static constexpr int kParts = kWord / kWidth;
  Vector<T> part[kParts];
};

template <class T, class F, class... More>
NZPASS_INLINE Lanes<T> map(F f, const Lanes<T>& a, const More&... more) {
  Lanes<T> out;
  NZPASS_UNROLL
  for (int p = 0; p < Lanes<T>::kParts; ++p) out.part[p] = (Vector<T>)f(a.part[p], more.part[p]...);
  return out;
}

template <class T>
NZPASS_INLINE Lanes<T> splat(T value) {
  Lanes<T> out;
  // Subtracting zero, unlike adding it, keeps the sign of -0.0.
  NZPASS_UNROLL
  for (auto& part : out.part) part = value - Vector<T>{};
  return out;
}

template <class To, class From>
NZPASS_INLINE Lanes<To> cast(const Lanes<From>& a) {
  constexpr int width = std::min(Lanes<To>::kWidth, Lanes<From>::kWidth);
  Lanes<To> out;
  NZPASS_UNROLL
  for (int i = 0; i < kWord; i += width) {
    const auto piece = read<Vector<From, width>>((const char*)&a + i * sizeof(From));
    write((char*)&out + i * sizeof(To), __builtin_convertvector(piece, Vector<To, width>));
  }
  return out;
}

// One bit for each lane of a comparison's result.
template <class V>
NZPASS_INLINE uint64_t lane_bits(V mask) {
  constexpr int size = sizeof(mask[0]);
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (size == 1) return _mm512_movepi8_mask((__m512i)mask);
  if constexpr (size == 2) return _mm512_movepi16_mask((__m512i)mask);
  if constexpr (size == 4) return _mm512_movepi32_mask((__m512i)mask);
  if constexpr (size == 8) return _mm512_movepi64_mask((__m512i)mask);
#elif defined(CPU_CAPABILITY_AVX2)
  const __m256i m = (__m256i)mask;
  if constexpr (size == 1) return uint32_t(_mm256_movemask_epi8(m));
  if constexpr (size == 2) {
    return _mm_movemask_epi8(
        _mm_packs_epi16(_mm256_castsi256_si128(m), _mm256_extracti128_si256(m, 1)));
  }
  if constexpr (size == 4) return _mm256_movemask_ps((__m256)m);
  if constexpr (size == 8) return _mm256_movemask_pd((__m256d)m);
#else
  uint64_t bits = 0;
  NZPASS_UNROLL
  for (int i = 0; i < kVectorBytes / size; ++i) bits |= uint64_t(mask[i] & 1) << i;
  return bits;
#endif
}

#define NZPASS_COMPARISON(name, op)                                      \
  template <class T>                                                     \
  NZPASS_INLINE uint64_t name(const Lanes<T>& a, const Lanes<T>& b) {    \
    uint64_t bits = 0;                                                   \
    NZPASS_UNROLL                                                        \
    for (int p = 0; p < Lanes<T>::kParts; ++p) {                         \
      bits |= lane_bits(a.part[p] op b.part[p]) << p * Lanes<T>::kWidth; \
    }                                                                    \
    return bits;                                                         \
  }
NZPASS_COMPARISON(lt, <)
NZPASS_COMPARISON(le, <=)
NZPASS_COMPARISON(gt, >)
NZPASS_COMPARISON(ge, >=)
NZPASS_COMPARISON(eq, ==)
NZPASS_COMPARISON(ne, !=)

// Integers wrap round, as in eager, which C++ promises only for unsigned types.
template <class T>
using Wrapping = Vector<typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                                    std::common_type<T>>::type>;

#define NZPASS_ARITHMETIC(name, op)                                                    \
  template <class T>                                                                   \
  NZPASS_INLINE Lanes<T> name(const Lanes<T>& a, const Lanes<T>& b) {                  \
    return map([](auto x, auto y) { return (Wrapping<T>)x op (Wrapping<T>)y; }, a, b); \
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
NZPASS_INLINE uint64_t logical_not(uint64_t a) { return ~a; }

template <class T>
NZPASS_INLINE Lanes<T> neg(const Lanes<T>& a) {
  return map([](auto x) { return -(Wrapping<T>)x; }, a);
}

template <class T>
NZPASS_INLINE Lanes<T> abs(const Lanes<T>& a) {
  if constexpr (std::is_floating_point_v<T>) {
    using Bits = decltype(a.part[0] < a.part[0]);
    return map([](auto x, auto sign) { return (Bits)x & ~(Bits)sign; }, a, splat(T(-0.0)));
  } else {
    return map([](auto x, auto minus) { return x < 0 ? minus : x; }, a, neg(a));
  }
}

// The divisor is a positive integer.
template <class T>
NZPASS_INLINE Lanes<T> remainder(const Lanes<T>& a, const Lanes<T>& b) {
  return map([](auto x, auto y) { return x % y < 0 ? x % y + y : x % y; }, a, b);
}

// ATen's own vector functions, which Inductor's kernels call too.
template <class T, class F>
NZPASS_INLINE Lanes<T> map_aten(F f, const Lanes<T>& a) {
  using Aten = at::vec::Vectorized<T>;
  T values[kWord];
  write(values, a);
  for (int i = 0; i < kWord; i += Aten::size()) f(Aten::loadu(values + i)).store(values + i);
  return read<Lanes<T>>(values);
}

#define NZPASS_FUNCTION(name, value)                    \
  template <class T>                                    \
  NZPASS_INLINE Lanes<T> name(const Lanes<T>& a) {      \
    return map_aten([](auto x) { return value; }, a);   \
  }
NZPASS_FUNCTION(sqrt, x.sqrt())
NZPASS_FUNCTION(exp, x.exp())
NZPASS_FUNCTION(log, x.log())
NZPASS_FUNCTION(sin, x.sin())
NZPASS_FUNCTION(cos, x.cos())
NZPASS_FUNCTION(tanh, x.tanh())
NZPASS_FUNCTION(sigmoid, (decltype(x)(1) + x.neg().exp()).reciprocal())

template <class T>
NZPASS_INLINE Lanes<T> load(const T* from) {
  Lanes<T> out;
  NZPASS_UNROLL
  for (int p = 0; p < Lanes<T>::kParts; ++p) {
    out.part[p] = read<Vector<T>>(from + p * Lanes<T>::kWidth);
  }
  return out;
}

// Any byte but zero is true.
NZPASS_INLINE uint64_t load(const bool* from) {
  return ne(load(reinterpret_cast<const uint8_t*>(from)), splat<uint8_t>(0));
}

NZPASS_INLINE Lanes<float> load(const at::BFloat16* from) {
  Lanes<float> out;
  NZPASS_UNROLL
  for (int p = 0; p < Lanes<float>::kParts; ++p) {
    const auto halves = read<Vector<uint16_t, Lanes<float>::kWidth>>(from + p * out.kWidth);
    out.part[p] = (Vector<float>)(__builtin_convertvector(halves, Vector<uint32_t>) << 16);
  }
  return out;
}

NZPASS_INLINE Lanes<float> load(const at::Half* from) {
  Lanes<float> out;
  NZPASS_UNROLL
  for (int p = 0; p < Lanes<float>::kParts; ++p, from += out.kWidth) {
#if defined(CPU_CAPABILITY_AVX512)
    out.part[p] = _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(CPU_CAPABILITY_AVX2)
    out.part[p] = _mm256_cvtph_ps(read<__m128i>(from));
#else
    for (int i = 0; i < out.kWidth; ++i) out.part[p][i] = from[i];
#endif
  }
  return out;
}

NZPASS_INLINE Lanes<float> round_to_bfloat16(const Lanes<float>& a) {
  const auto nearest_even = [](Vector<float> x) {
    const auto bits = (Vector<uint32_t>)x;
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000 : bits;
  };
  return map(nearest_even, a);
}

NZPASS_INLINE Lanes<float> round_to_float16(const Lanes<float>& a) {
  const auto nearest_even = [](Vector<float> x) {
#if defined(CPU_CAPABILITY_AVX512)
    return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CPU_CAPABILITY_AVX2)
    return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
    for (int i = 0; i < Lanes<float>::kWidth; ++i) x[i] = at::Half(x[i]);
    return x;
#endif
  };
  return map(nearest_even, a);
}

}  // namespace nzpass
#endif
