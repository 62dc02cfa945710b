// Vectors of the width that Inductor's choice of instruction set gives, in GCC's notation.
#ifndef NZPASS_VECTOR_H
#define NZPASS_VECTOR_H

#include <cstring>

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#define NZPASS_NEON
#include <arm_neon.h>
#endif

#define NZPASS_INLINE inline __attribute__((always_inline))
#define NZPASS_LAMBDA __attribute__((always_inline))
#define NZPASS_UNROLL _Pragma("GCC unroll 64")

namespace nzpass {

#if defined(CPU_CAPABILITY_AVX512)
constexpr int kVectorBytes = 64;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Width>
struct VectorOf {
  typedef T type __attribute__((vector_size(Width * sizeof(T))));
};
template <class T, int Width = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, Width>::type;

// Loads and stores that assume no alignment.
template <class V>
NZPASS_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
NZPASS_INLINE void write(void* to, const V& value) {
  std::memcpy(to, &value, sizeof value);
}

NZPASS_INLINE int popcount(uint64_t bits) { return __builtin_popcountll(bits); }

template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
template <class V>
constexpr int kWidth = sizeof(V) / sizeof(Lane<V>);

// Reinterprets the first bytes of a value, padded with zeros if it is shorter.
template <class To, class From>
NZPASS_INLINE To resize(const From& from) {
  To to = {};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

template <class T, class V>
NZPASS_INLINE auto cast(V a) {
  return __builtin_convertvector(a, Vector<T, kWidth<V>>);
}

template <int Bytes>
using Unsigned = std::conditional_t<
    Bytes == 1, uint8_t,
    std::conditional_t<Bytes == 2, uint16_t, std::conditional_t<Bytes == 4, uint32_t, uint64_t>>>;

// Writes `count` copies of an integer, and returns their end. It may write up to `limit`, and
// never past it. A short run is one store, with no branch on its length.
template <class T>
NZPASS_INLINE T* fill_run(T* out, T* limit, uint64_t count, T value) {
  constexpr int width = std::min<int>(8, kVectorBytes / sizeof(T));
  if (__builtin_expect(count <= width && limit - out >= width, 1)) {
    write(out, value + Vector<T, width>{});
    return out + count;
  }
  T* const end = out + std::min<uint64_t>(count, limit - out);
  for (; out < end && limit - out >= width; out += width) write(out, value + Vector<T, width>{});
  for (; out < end; ++out) *out = value;
  return end;
}

// One bit for each lane of a comparison's result.
template <class V>
NZPASS_INLINE uint64_t lane_bits(V mask) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  constexpr int size = sizeof(Lane<V>);
  if constexpr (sizeof mask == 64) {
    if constexpr (size == 1) return _mm512_movepi8_mask((__m512i)mask);
    if constexpr (size == 2) return _mm512_movepi16_mask((__m512i)mask);
    if constexpr (size == 4) return _mm512_movepi32_mask((__m512i)mask);
    if constexpr (size == 8) return _mm512_movepi64_mask((__m512i)mask);
  } else if constexpr (sizeof mask == 32) {
    const __m256i m = (__m256i)mask;
    if constexpr (size == 1) return uint32_t(_mm256_movemask_epi8(m));
    if constexpr (size == 2) {
      return _mm_movemask_epi8(
          _mm_packs_epi16(_mm256_castsi256_si128(m), _mm256_extracti128_si256(m, 1)));
    }
    if constexpr (size == 4) return _mm256_movemask_ps((__m256)m);
    if constexpr (size == 8) return _mm256_movemask_pd((__m256d)m);
  } else {
    const __m128i m = resize<__m128i>(mask);
    if constexpr (size == 1) return _mm_movemask_epi8(m);
    if constexpr (size == 2) return _mm_movemask_epi8(_mm_packs_epi16(m, _mm_setzero_si128()));
    if constexpr (size == 4) return _mm_movemask_ps((__m128)m);
  }
#elif defined(NZPASS_NEON)
  // Keeps bit k of lane k, and adds the lanes up.
  const auto bytes = resize<uint8x16_t>(cast<int8_t>(mask)) & (uint8x16_t)vdupq_n_u64(0x8040201008040201);
  const uint64_t low = vaddv_u8(vget_low_u8(bytes));
  return kWidth<V> <= 8 ? low : low | uint64_t(vaddv_u8(vget_high_u8(bytes))) << 8;
#else
  // Keeps bit k of byte k, and lets a multiplication add the eight bytes up.
  const auto halves = resize<Vector<uint64_t, 2>>(cast<int8_t>(mask)) & 0x8040201008040201;
  return (halves[0] * 0x0101010101010101 >> 56) | (halves[1] * 0x0101010101010101 >> 56) << 8;
#endif
}

#if defined(CPU_CAPABILITY_AVX512)
// Written with operators, GCC turns the mask register into a vector and back.
template <int OnIntegers, int OnFloats, class V>
NZPASS_INLINE uint64_t compare(V a, V b) {
  using T = Lane<V>;
  const __m512i x = (__m512i)a, y = (__m512i)b;
  if constexpr (std::is_same_v<T, float>) return _mm512_cmp_ps_mask(a, b, OnFloats);
  else if constexpr (std::is_same_v<T, double>) return _mm512_cmp_pd_mask(a, b, OnFloats);
  else if constexpr (std::is_same_v<T, uint8_t>) return _mm512_cmp_epu8_mask(x, y, OnIntegers);
  else if constexpr (std::is_same_v<T, int8_t>) return _mm512_cmp_epi8_mask(x, y, OnIntegers);
  else if constexpr (std::is_same_v<T, int16_t>) return _mm512_cmp_epi16_mask(x, y, OnIntegers);
  else if constexpr (std::is_same_v<T, int32_t>) return _mm512_cmp_epi32_mask(x, y, OnIntegers);
  else return _mm512_cmp_epi64_mask(x, y, OnIntegers);
}
#define NZPASS_WHOLE_REGISTER(integers, floats) \
  if constexpr (sizeof a == 64) return compare<integers, floats>(a, b);
#else
#define NZPASS_WHOLE_REGISTER(integers, floats)
#endif

// Comparisons give one bit for each lane.
#define NZPASS_COMPARISON(name, op, integers, floats) \
  template <class V>                                  \
  NZPASS_INLINE uint64_t name(V a, V b) {             \
    NZPASS_WHOLE_REGISTER(integers, floats)           \
    return lane_bits(a op b);                         \
  }
NZPASS_COMPARISON(lt, <, _MM_CMPINT_LT, _CMP_LT_OQ)
NZPASS_COMPARISON(le, <=, _MM_CMPINT_LE, _CMP_LE_OQ)
NZPASS_COMPARISON(gt, >, _MM_CMPINT_NLE, _CMP_GT_OQ)
NZPASS_COMPARISON(ge, >=, _MM_CMPINT_NLT, _CMP_GE_OQ)
NZPASS_COMPARISON(eq, ==, _MM_CMPINT_EQ, _CMP_EQ_OQ)
NZPASS_COMPARISON(ne, !=, _MM_CMPINT_NE, _CMP_NEQ_UQ)

}  // namespace nzpass
#endif
