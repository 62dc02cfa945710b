// Vector compress of contiguous elements, a register at a time.
#ifndef NZPASS_PACK_H
#define NZPASS_PACK_H

namespace nzpass {

// Packer<Bytes>::pack(bits, from, to) reads kLanes elements and moves the selected ones to the
// front. It stores all kLanes, so it writes up to kLanes elements past the kept ones.
// kLanes is 0 where the instruction set has no such operation.
template <int Bytes>
struct Packer {
  static constexpr int kLanes = 0;
};

#define NZPASS_PACKER(bytes, lanes, Register, packed)                        \
  template <>                                                                \
  struct Packer<bytes> {                                                     \
    static constexpr int kLanes = lanes;                                     \
    static NZPASS_INLINE void pack(uint64_t bits, const char* from, char* to) { \
      const Register v = read<Register>(from);                               \
      write(to, packed);                                                     \
    }                                                                        \
  };

#if defined(CPU_CAPABILITY_AVX512)
// On AMD, compress to memory is slow and zero-masking has a false dependency: merge, then store.
NZPASS_PACKER(4, 16, __m512i, _mm512_mask_compress_epi32(v, bits, v))
NZPASS_PACKER(8, 8, __m512i, _mm512_mask_compress_epi64(v, bits, v))
#elif defined(CPU_CAPABILITY_AVX2)
// Doubles each of four bits, so that a 64-bit lane moves as two 32-bit lanes.
constexpr uint8_t kDoubled[16] = {0x00, 0x03, 0x0c, 0x0f, 0x30, 0x33, 0x3c, 0x3f,
                                  0xc0, 0xc3, 0xcc, 0xcf, 0xf0, 0xf3, 0xfc, 0xff};
NZPASS_INLINE __m256i pack_dwords(__m256i v, uint64_t bits) {
  return _mm256_permutevar8x32_epi32(v, read<__m256i>(kBitNumbers<uint32_t>.of[bits]));
}
NZPASS_PACKER(4, 8, __m256i, pack_dwords(v, bits))
NZPASS_PACKER(8, 4, __m256i, pack_dwords(v, kDoubled[bits]))
#endif

#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VBMI2__)
NZPASS_PACKER(1, 64, __m512i, _mm512_mask_compress_epi8(v, bits, v))
NZPASS_PACKER(2, 32, __m512i, _mm512_mask_compress_epi16(v, bits, v))
#elif defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
NZPASS_INLINE int64_t pack_bytes(int64_t v, uint64_t bits) {
  const __m128i order = _mm_cvtsi64_si128(read<int64_t>(kBitNumbers<uint8_t>.of[bits]));
  return _mm_cvtsi128_si64(_mm_shuffle_epi8(_mm_cvtsi64_si128(v), order));
}
NZPASS_INLINE __m128i pack_shorts(__m128i v, uint64_t bits) {
  const auto lanes = read<Vector<uint16_t, 8>>(kBitNumbers<uint16_t>.of[bits]);
  return _mm_shuffle_epi8(v, (__m128i)(lanes * 0x0202 + 0x0100));
}
NZPASS_PACKER(1, 8, int64_t, pack_bytes(v, bits))
NZPASS_PACKER(2, 8, __m128i, pack_shorts(v, bits))
#endif

#if defined(NZPASS_NEON)
// For each mask of a register's lanes, the bytes of the selected ones.
template <int Bytes>
struct ByteOrders {
  alignas(16) uint8_t of[1 << 16 / Bytes][16] = {};

  constexpr ByteOrders() {
    for (int bits = 0; bits < 1 << 16 / Bytes; ++bits) {
      for (int byte = 0, found = 0; byte < 16; ++byte) {
        if (bits >> byte / Bytes & 1) of[bits][found++] = byte;
      }
    }
  }
};
template <int Bytes>
inline constexpr ByteOrders<Bytes> kByteOrders{};

NZPASS_PACKER(1, 8, uint8x8_t, vtbl1_u8(v, vld1_u8(kBitNumbers<uint8_t>.of[bits])))
NZPASS_PACKER(2, 8, uint8x16_t, vqtbl1q_u8(v, vld1q_u8(kByteOrders<2>.of[bits])))
NZPASS_PACKER(4, 4, uint8x16_t, vqtbl1q_u8(v, vld1q_u8(kByteOrders<4>.of[bits])))
NZPASS_PACKER(8, 2, uint8x16_t, vqtbl1q_u8(v, vld1q_u8(kByteOrders<8>.of[bits])))
#endif

// Reads all the tile's words' elements, and writes up to kLanes elements past the kept ones.
template <int Bytes>
void pack_tile(const Tile& tile, const char* __restrict__ from, char* __restrict__ to) {
  constexpr int lanes = Packer<Bytes>::kLanes;
  if constexpr (lanes > 0) {
    const uint64_t* const end = tile.words + tile.word_count;
    for (const uint64_t* word = tile.words; word < end; ++word, from += kWord * Bytes) {
      const uint64_t all = *word;
      read_ahead(reinterpret_cast<const Unsigned<Bytes>*>(from));
      NZPASS_UNROLL
      for (int i = 0; i < kWord; i += lanes) {
        const uint64_t bits = all >> i & ~uint64_t{0} >> (kWord - lanes);
        Packer<Bytes>::pack(bits, from + i * Bytes, to);
        to += popcount(bits) * Bytes;
      }
    }
  }
}

}  // namespace nzpass
#endif
