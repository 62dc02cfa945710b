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
    if (sparser_than(kSparsePerBlock)) {
      locate_sparse(positions.at);
    } else {
      locate_dense(positions.at);
    }
  }

 private:
  // Takes three bits from every word, set or not: a branch for each would be mispredicted.
  void locate_sparse(uint32_t* __restrict__ out) const {
    for (int64_t w = 0; w < word_count; ++w) {
      uint64_t bits = words[w];
      uint32_t* next = out;
      out += popcount(bits);
      do {
        NZPASS_UNROLL
        for (int i = 0; i < 3; ++i, bits &= bits - 1) {
          *next++ = w * kWord + __builtin_ctzll(bits | uint64_t{1} << 63);
        }
      } while (__builtin_expect(bits != 0, 0));
    }
  }

  void locate_dense(uint32_t* __restrict__ out) const {
#if defined(CPU_CAPABILITY_AVX512)
    Vector<uint32_t> numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const char* bytes = reinterpret_cast<const char*>(words);
    for (int64_t w = 0; w < word_count; ++w) {
      NZPASS_UNROLL
      for (int i = 0; i < 4; ++i, numbers += 16, bytes += 2) {
        const uint16_t bits = read<uint16_t>(bytes);
        write(out, _mm512_mask_compress_epi32((__m512i)numbers, bits, (__m512i)numbers));
        out += popcount(bits);
      }
    }
#else
    Vector<uint32_t> base = {};
    for (int64_t w = 0; w < word_count; ++w) {
      uint64_t bits = words[w];
      NZPASS_UNROLL
      for (int i = 0; i < 8; ++i, base += 8, bits >>= 8) {
        NZPASS_UNROLL
        for (int lane = 0; lane < 8; lane += kVectorBytes / 4) {
          const uint32_t* numbers = kBitNumbers<uint32_t>.of[bits & 255] + lane;
          write(out + lane, read<Vector<uint32_t>>(numbers) + base);
        }
        out += popcount(bits & 255);
      }
    }
#endif
  }
};

// Visits the set bits whose ranks are in [begin, end). Calls visit(tile, from, to) for each
// tile that holds some, where [from, to) are their ranks within the tile.
// Threads split the ranks, not the positions, so a clustered mask loads them evenly.
template <class Visit>
NZPASS_INLINE void for_each_tile(const Selection& selection, int64_t begin, int64_t end,
                                 const Visit& visit) {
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
