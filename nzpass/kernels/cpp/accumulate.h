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
      for (int64_t i = 0; i < length; ++i) {
        const int64_t row = indices[i] + (indices[i] < 0 ? rows : 0);
        if (row < begin || row >= end) continue;
        T* to = out + row * size;
        const T* from = values + i * size;
        if (!KeepsBase && !std::exchange(started[row], 1)) {
          std::copy_n(from, int64_t(size), to);
          continue;
        }
        int64_t at = 0;
        for (; at + kWidth<V> <= size; at += kWidth<V>) write(to + at, combined<How>(read<V>(to + at), read<V>(from + at)));
        for (; at < size; ++at) to[at] = combined<How>(to[at], from[at]);
      }
    };
    width == 1 ? all(std::integral_constant<int64_t, 1>{}) : all(width);
  });
}

}  // namespace nzpass

#endif
