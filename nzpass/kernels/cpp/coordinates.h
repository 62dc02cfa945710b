// coordinates: writes the position of every set bit, one column for each dimension.
#ifndef NZPASS_COORDINATES_H
#define NZPASS_COORDINATES_H

namespace nzpass {

// out[i] = base + values[i] for i in [0, n). Writes nothing outside that range.
NZPASS_INLINE void widen(int64_t* __restrict__ out, const uint32_t* values, int64_t n,
                         int64_t base) {
  constexpr int width = kVectorBytes / sizeof(int64_t);
  if (n < width) {
    for (int64_t i = 0; i < n; ++i) out[i] = base + values[i];
    return;
  }
  const auto store = [=](int64_t i) {
#if defined(CPU_CAPABILITY_AVX512)
    const auto wide = (Vector<int64_t>)_mm512_cvtepu32_epi64(read<__m256i>(values + i));
#elif defined(CPU_CAPABILITY_AVX2)
    const auto wide = (Vector<int64_t>)_mm256_cvtepu32_epi64(read<__m128i>(values + i));
#else
    const Vector<int64_t> wide = {values[i], values[i + 1]};
#endif
    write(out + i, wide + base);
  };
  // The first and last stores overlap the others, which are aligned.
  store(0);
  const int64_t aligned = width - reinterpret_cast<uintptr_t>(out) / sizeof(int64_t) % width;
  _Pragma("GCC unroll 4")
  for (int64_t i = aligned; i + width < n; i += width) store(i);
  store(n - width);
}

// Writes a tile's positions, eight at a time, and so up to eight values past their end.
inline void write_positions(const Tile& tile, int64_t* __restrict__ out) {
  constexpr int width = kVectorBytes / sizeof(int64_t);
  Vector<int64_t> base = tile.first + Vector<int64_t>{};
  for (const uint64_t *next = tile.words, *end = next + tile.word_count; next < end; ++next) {
    uint64_t word = *next;
    NZPASS_UNROLL
    for (int i = 0; i < kWord; i += 8, word >>= 8, base += 8) {
      const uint8_t bits = word;
      NZPASS_UNROLL
      for (int lane = 0; lane < 8; lane += width) {
#if defined(CPU_CAPABILITY_AVX512)
        const __m128i numbers = _mm_cvtsi64_si128(read<int64_t>(kBitNumbers<uint8_t>.of[bits]));
        write(out, (Vector<int64_t>)_mm512_cvtepu8_epi64(numbers) + base);
#else
        write(out + lane, read<Vector<int64_t>>(kBitNumbers<int64_t>.of[bits] + lane) + base);
#endif
      }
      out += popcount(bits);
    }
  }
}

// Splits positions within a tile into a coordinate and a carry to the next dimension out,
// by a multiplication and a shift. A tile crosses the end of a dimension longer than itself
// at most once, so only the last kTile coordinates of such a dimension take part.
class Axis {
  static constexpr int kNumeratorBits = 12;
  static_assert(2 * kTile <= 1 << kNumeratorBits);
  int64_t size_;
  uint32_t period_, multiplier_, shift_;

 public:
  Axis() = default;
  explicit Axis(int64_t size) : size_(size), period_(std::min(size, kTile)) {
    for (shift_ = 0; uint32_t{1} << shift_ < period_;) ++shift_;
    shift_ += kNumeratorBits;
    multiplier_ = ceil_div(int64_t{1} << shift_, period_);
  }

  // Writes this dimension's coordinates of first + offsets[i], for i in [0, n), and leaves
  // `first` and `offsets` counting in units of the whole dimension.
  NZPASS_INLINE void split(int64_t* out, int64_t& first, uint32_t* offsets, int64_t n) const {
    const int64_t start = first % size_;
    first /= size_;
    const uint32_t lead = std::max<int64_t>(start - (size_ - period_), 0);
    const uint32_t period = period_, multiplier = multiplier_, shift = shift_;
    Positions rest;
    for (int64_t i = 0; i < n; i += kVectorBytes / sizeof(uint32_t)) {
      const auto position = read<Vector<uint32_t>>(offsets + i) + lead;
      const auto carry = position * multiplier >> shift;
      write(offsets + i, carry);
      write(rest.at + i, position - carry * period);
    }
    const int64_t base = start - lead;
    const int64_t unwrapped =
        base == 0 || offsets[n - 1] == 0 ? n : std::upper_bound(offsets, offsets + n, 0u) - offsets;
    widen(out, rest.at, unwrapped, base);
    widen(out + unwrapped, rest.at + unwrapped, n - unwrapped, 0);
  }
};

// `out` holds Rank columns of `rows` values each. If Padded, those past the count are `fill`.
template <bool Padded, int Rank>
void coordinates(const int64_t* data, int64_t* out, int64_t rows, int64_t fill,
                 const int64_t (&size)[Rank], int max_threads) {
  int64_t length = 1;
  for (int64_t extent : size) length *= extent;
  const Selection selection(data, length);
  const int64_t count = selection.used(rows, Padded);
  for (int d = 0; d < Rank; ++d) std::fill(out + d * rows + count, out + (d + 1) * rows, fill);
  if (count == 0) return;
  Axis axes[Rank];
  for (int d = 1; d < Rank; ++d) axes[d] = Axis(size[d]);

  const int64_t bytes = count * Rank * sizeof(int64_t);
  prepare_pages(out, bytes);
  parallel(count, bytes + length / 4, max_threads, [&](int64_t begin, int64_t end) {
    Positions positions;
    for_each_tile(selection, begin, end, [&](const Tile& tile, int64_t from, int64_t to) {
      const bool room_to_overrun = from == 0 && tile.rank + tile.count + 8 <= end;
      if (Rank == 1 && room_to_overrun && !tile.sparser_than(kDirectPerBlock)) {
        write_positions(tile, out + tile.rank);
        return;
      }
      tile.locate(positions);
      int64_t first = tile.first;
      int64_t* row = out + tile.rank + from;
      for (int d = Rank - 1; d > 0; --d) {
        axes[d].split(row + d * rows, first, positions.at + from, to - from);
      }
      widen(row, positions.at + from, to - from, first);
    });
  });
}

}  // namespace nzpass
#endif
