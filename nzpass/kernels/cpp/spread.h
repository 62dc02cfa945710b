// Vector expand into contiguous elements, a register at a time: the inverse of pack.h.
#ifndef NZPASS_SPREAD_H
#define NZPASS_SPREAD_H

namespace nzpass {

// Spreader<Bytes>::spread(bits, from, to) reads kLanes elements at each place, and stores kLanes
// at `to`, the selected ones replaced. kLanes is 0 where the instruction set has no such operation.
template <int Bytes>
struct Spreader {
  static constexpr int kLanes = 0;
};

#define NZPASS_SPREADER(bytes, lanes, Register, merged)                           \
  template <>                                                                     \
  struct Spreader<bytes> {                                                        \
    static constexpr int kLanes = lanes;                                          \
    static NZPASS_INLINE void spread(uint64_t bits, const char* from, char* to) { \
      const Register v = read<Register>(from), old = read<Register>(to);          \
      write(to, merged);                                                          \
    }                                                                             \
  };

#if defined(CPU_CAPABILITY_AVX512)
NZPASS_SPREADER(4, 16, __m512i, _mm512_mask_expand_epi32(old, bits, v))
NZPASS_SPREADER(8, 8, __m512i, _mm512_mask_expand_epi64(old, bits, v))
#if defined(__AVX512VBMI2__)
NZPASS_SPREADER(1, 64, __m512i, _mm512_mask_expand_epi8(old, bits, v))
NZPASS_SPREADER(2, 32, __m512i, _mm512_mask_expand_epi16(old, bits, v))
#endif
#elif defined(CPU_CAPABILITY_AVX2)
// For each byte, the rank of each set bit, and -1 for each clear one.
struct BitRanks {
  alignas(32) int32_t of[256][8] = {};

  constexpr BitRanks() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, found = 0; bit < 8; ++bit) of[byte][bit] = byte >> bit & 1 ? found++ : -1;
    }
  }
};
inline constexpr BitRanks kBitRanks{};

NZPASS_INLINE __m256 spread_dwords(__m256 v, __m256 old, uint64_t bits) {
  const __m256i ranks = read<__m256i>(kBitRanks.of[bits]);
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(v, ranks), old, (__m256)ranks);
}
NZPASS_SPREADER(4, 8, __m256, spread_dwords(v, old, bits))
NZPASS_SPREADER(8, 4, __m256, spread_dwords(v, old, kDoubled[bits]))
#endif

// Rewrites all the tile's words' elements, and reads up to kLanes elements past the packed ones.
template <int Bytes>
void spread_tile(const Tile& tile, char* __restrict__ full, const char* __restrict__ packed) {
  constexpr int lanes = Spreader<Bytes>::kLanes;
  if constexpr (lanes > 0) {
    const uint64_t* const end = tile.words + tile.word_count;
    for (const uint64_t* word = tile.words; word < end; ++word, full += kWord * Bytes) {
      const uint64_t all = *word;
      NZPASS_UNROLL
      for (int i = 0; i < kWord; i += lanes) {
        const uint64_t bits = all >> i & ~uint64_t{0} >> (kWord - lanes);
        Spreader<Bytes>::spread(bits, packed, full + i * Bytes);
        packed += popcount(bits) * Bytes;
      }
    }
  }
}

}  // namespace nzpass
#endif
