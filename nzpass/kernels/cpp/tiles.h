// Walks a selection in tiles, and turns a tile's set bits into positions.
#ifndef NZPASS_TILES_H
#define NZPASS_TILES_H

namespace nzpass {

constexpr int64_t kTileBlocks = kTile / kBlock;
static_assert(kTile % kBlock == 0);

// For each byte, the numbers of its set bits, in order.
template <class T>
struct BitNumbers {
  alignas(8 * sizeof(T)) T of[256][8] = {};

  constexpr BitNumbers() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, found = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) of[byte][found++] = bit;
      }
    }
  }
};
template <class T>
inline constexpr BitNumbers<T> kBitNumbers{};

// Writes `first` plus the number of each set bit, as eight values, and returns their real end.
NZPASS_INLINE uint32_t* number_byte(uint8_t bits, uint32_t first, uint32_t* out) {
  using Numbers = Vector<uint32_t, std::min(8, kVectorBytes / 4)>;
  NZPASS_UNROLL
  for (int lane = 0; lane < 8; lane += kWidth<Numbers>) {
    write(out + lane, read<Numbers>(kBitNumbers<uint32_t>.of[bits] + lane) + first);
  }
  return out + popcount(bits);
}

// Writes the number of each set bit of some words, and up to 16 more values.
NZPASS_INLINE void number_bits(const uint64_t* words, int64_t count, uint32_t* __restrict__ out) {
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(words);
#if defined(CPU_CAPABILITY_AVX512)
  Vector<uint32_t> numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  _Pragma("GCC unroll 4")
  for (int64_t i = 0; i < count * 8; i += 2, numbers += 16) {
    const uint16_t bits = read<uint16_t>(bytes + i);
    write(out, _mm512_mask_compress_epi32((__m512i)numbers, bits, (__m512i)numbers));
    out += popcount(bits);
  }
#else
  _Pragma("GCC unroll 8")
  for (int64_t i = 0; i < count * 8; ++i) out = number_byte(bytes[i], i * 8, out);
#endif
}

// Room for a tile's positions, and for the vector stores and loads that pass their end.
struct Positions {
  alignas(64) uint32_t at[kTile + kWord];
};

struct Tile {
  int64_t first;  // the position of its first bit
  const uint64_t* words;
  int64_t word_count;
  int64_t rank;   // set bits before it
  int64_t count;  // set bits in it

  bool sparser_than(int64_t per_block) const {
    return count * kBlockWords < per_block * word_count;
  }

  // Writes the positions of the set bits, counted from `first`, and up to 16 more values.
  void locate(Positions& positions) const {
    if (!sparser_than(kSparsePerBlock)) return number_bits(words, word_count, positions.at);

    // Lists the bytes that are not zero first: a branch for each would be mispredicted.
    // Words are stored up to the end of a block, so whole vectors can be read.
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(words);
    const int64_t summary_words = ceil_div(word_count * sizeof(uint64_t), kWord);
    uint64_t summary[kTile / 8 / kWord];
    int64_t used_count = 0;
    for (int64_t w = 0; w < summary_words; ++w) {
      summary[w] = 0;
      NZPASS_UNROLL
      for (int i = 0; i < kWord; i += kVectorBytes) {
        summary[w] |= ne(read<Vector<uint8_t>>(bytes + w * kWord + i), Vector<uint8_t>{}) << i;
      }
      used_count += popcount(summary[w]);
    }
    uint32_t used[kTile / 8 + 16];
    number_bits(summary, summary_words, used);
    uint32_t* out = positions.at;
    for (int64_t i = 0; i < used_count; ++i) out = number_byte(bytes[used[i]], used[i] * 8, out);
  }
};

// Visits the set bits whose ranks are in [begin, end). Calls visit(tile, from, to) for each
// tile that holds some, where [from, to) are their ranks within the tile.
// Threads split the ranks, not the positions, so a clustered mask loads them evenly.
template <class Visit>
NZPASS_INLINE void for_each_tile(const Selection& selection, int64_t begin, int64_t end,
                                 const Visit& visit) {
  if (begin >= end) return;
  const int64_t* starts = selection.starts;
  int64_t block = std::upper_bound(starts, starts + selection.blocks, begin) - starts - 1;
  for (; block < selection.blocks && starts[block] < end; block += kTileBlocks) {
    const int64_t first = block * kBlock, rank = starts[block];
    const int64_t count = starts[std::min(block + kTileBlocks, selection.blocks)] - rank;
    if (count == 0) continue;
    const int64_t word_count = ceil_div(std::min(kTile, selection.length - first), kWord);
    visit(Tile{first, selection.words + block * kBlockWords, word_count, rank, count},
          std::max<int64_t>(begin - rank, 0), std::min(end - rank, count));
  }
}

}  // namespace nzpass
#endif
