// accumulate: combines rows into the rows that their indices name, in order and with no atomics.
#ifndef NZPASS_ACCUMULATE_H
#define NZPASS_ACCUMULATE_H

#include <vector>

namespace nzpass {

enum class Combine { sum, amax, amin };

// Of numbers or of vectors. A NaN on either side stays.
template <Combine How, class V>
NZPASS_INLINE V combined(V a, V b) {
  if constexpr (How == Combine::sum) return a + b;
  const V extreme = (How == Combine::amax ? b > a : b < a) ? b : a;
  return b != b ? b : extreme;
}

// An index from `least` to -1 counts from the end. Unless `KeepsBase`, a row that some index names
// starts from the first of its values. Each thread reads every index, and owns a range of the result.
template <Combine How, bool KeepsBase, class Index, class T>
void accumulate(const Index* indices, const T* values, T* out, int64_t length, int64_t rows,
                int64_t width, int64_t least, int max_threads) {
  bool outside = false;
  for (int64_t i = 0; i < length; ++i) outside |= (indices[i] < least) | (indices[i] >= rows);
  if (outside) throw std::runtime_error("nzpass: an index is out of bounds");
  std::vector<uint8_t> started(KeepsBase ? 0 : rows);
  using V = Vector<T>;
  // Reading the indices again is worth it only for rows of a vector or more.
  const int64_t traffic = width >= kWidth<V> ? length * width * sizeof(T) : 0;
  parallel(rows, traffic, max_threads, [&](int64_t begin, int64_t end) {
    const auto all = [&](const auto size) {
      const auto row_of = [=](int64_t i) -> int64_t { return indices[i] + (indices[i] < 0 ? rows : 0); };
      const auto add = [&](int64_t i, int64_t row) NZPASS_LAMBDA {
        T* to = out + row * size;
        const T* from = values + i * size;
        if (!KeepsBase && !std::exchange(started[row], 1)) return void(std::copy_n(from, int64_t(size), to));
        int64_t at = 0;
        for (; at + kWidth<V> <= size; at += kWidth<V>) write(to + at, combined<How>(read<V>(to + at), read<V>(from + at)));
        for (; at < size; ++at) to[at] = combined<How>(to[at], from[at]);
      };
      // A word of the indices at a time, since a branch on the owner of each would be mispredicted.
      for (int64_t first = 0; first < length; first += kWord) {
        const int64_t count = std::min(kWord, length - first);
        uint64_t own = ~uint64_t{0} >> (kWord - count);
        for (int64_t i = 0; end - begin < rows && i < count; ++i) {
          own ^= uint64_t(uint64_t(row_of(first + i) - begin) >= uint64_t(end - begin)) << i;
        }
        for (; own; own &= own - 1) add(first + __builtin_ctzll(own), row_of(first + __builtin_ctzll(own)));
      }
    };
    width == 1 ? all(std::integral_constant<int64_t, 1>{}) : all(width);
  });
}

}  // namespace nzpass

#endif
