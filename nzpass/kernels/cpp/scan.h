// scan: evaluates a predicate a word at a time, packs the bits and sums the blocks.
#ifndef NZPASS_SCAN_H
#define NZPASS_SCAN_H

namespace nzpass {

// Every kind of operand has fetch(first, length), which gives one block as something that
// load() accepts, readable up to the end of its last word. No kind reads past its tensor.

// A contiguous operand, one element back. Before its first element is a value that differs.
template <class T>
class Previous {
  const T* data_;
  alignas(64) T buffer_[kBlock];

 public:
  static constexpr int64_t kBytes = 0;

  explicit Previous(const T* data) : data_(data) {}
  Previous(const Previous& other) : data_(other.data_) {}

  NZPASS_INLINE const T* fetch(int64_t first, int64_t length) {
    if (first > 0 && length == kBlock) return data_ + first - 1;
    std::fill(buffer_ + length, buffer_ + kBlock, T(0));
    std::copy_n(data_ + first, length - 1, buffer_ + 1);
    buffer_[0] = first > 0 ? data_[first - 1] : T(data_[0] == T(0));
    return buffer_;
  }
};

// Fills one block's words.
template <int W, class Predicate, class... Blocks>
NZPASS_INLINE void scan_block(uint64_t* __restrict__ words, int64_t length,
                              const Predicate& predicate, Blocks... blocks) {
  const int64_t used = ceil_div(length, kWord);
  for (int64_t w = 0; w < used; ++w) {
    (read_ahead(blocks + w * kWord), ...);
    // Storing each vector's bits as they are is cheaper than shifting them into a word.
    constexpr int step = std::max(W, 8);
    _Pragma("GCC unroll 8")
    for (int i = 0; i < kWord; i += step) {
      Unsigned<step / 8> bits = 0;
      NZPASS_UNROLL
      for (int j = 0; j < step; j += W) bits |= predicate(blocks + (w * kWord + i + j)...) << j;
      write(reinterpret_cast<char*>(words + w) + i / 8, bits);
    }
  }
  if (length < kBlock) {
    words[used - 1] &= ~uint64_t{0} >> (-length & (kWord - 1));
    std::fill(words + used, words + kBlockWords, 0);
  }
}

NZPASS_INLINE int64_t count_block(const uint64_t* words) {
  int64_t count = 0;
  NZPASS_UNROLL
  for (int w = 0; w < kBlockWords; ++w) count += popcount(words[w]);
  return count;
}

// Turns the count of each block, which is stored after its start, into the next one's start.
inline int64_t sum_blocks(int64_t* starts, int64_t blocks) {
  int64_t total = starts[0] = 0;
  for (int64_t block = 1; block <= blocks; ++block) starts[block] = total += starts[block];
  return total;
}

// `predicate` takes a position in each operand, and gives a bit for each of W lanes from there.
template <int W, class Predicate, class... Operands>
void scan(int64_t* selection, int64_t length, int max_threads, const Predicate& predicate,
          const Operands&... operands) {
  const int64_t blocks = ceil_div(length, kBlock);
  uint64_t* words = reinterpret_cast<uint64_t*>(selection);
  int64_t* starts = selection + blocks * kBlockWords;

  // The operands are taken by value: each thread has its own cursors and buffers.
  const auto scan_range = [=](int64_t begin, int64_t end, Operands... own) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block * kBlock, size = std::min(kBlock, length - first);
      scan_block<W>(words + block * kBlockWords, size, predicate, own.fetch(first, size)...);
      // One block behind, so that the narrow stores have landed.
      if (block > begin) starts[block] = count_block(words + (block - 1) * kBlockWords);
    }
    starts[end] = count_block(words + (end - 1) * kBlockWords);
  };
  parallel(blocks, length * (Operands::kBytes + ... + 0), max_threads,
           [&](int64_t begin, int64_t end) { scan_range(begin, end, operands...); });
  sum_blocks(starts, blocks);
}

}  // namespace nzpass
#endif
