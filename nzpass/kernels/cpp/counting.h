// tally, repeat and histogram. No count or bin, however wrong, makes them write outside their result.
#ifndef NZPASS_COUNTING_H
#define NZPASS_COUNTING_H

#include <vector>

namespace nzpass {

// The total, the least of 0 and the counts, and the greatest of -1 and them.
template <class Count>
void tally(const Count* counts, int64_t* out, int64_t length, int max_threads) {
  using V = Vector<int64_t>;
  struct Part {
    Vector<uint64_t> total = {};
    V low = {}, high = V{} - 1;
  };
  const Chunks chunks(length, length * sizeof(Count), max_threads);
  std::vector<Part> parts(chunks.count);
  chunks.for_each([&](int64_t chunk, int64_t i, int64_t end) {
    Part own;
    const auto add = [&](V v, V for_high) {
      own.total += (Vector<uint64_t>)v;
      own.low = v < own.low ? v : own.low;
      own.high = for_high > own.high ? for_high : own.high;
    };
    for (; i + kWidth<V> <= end; i += kWidth<V>) {
      const V v = cast<int64_t>(read<Vector<Count, kWidth<V>>>(counts + i));
      add(v, v);
    }
    for (; i < end; ++i) add(V{counts[i]}, V{} + counts[i]);
    parts[chunk] = own;
  });
  uint64_t total = 0;
  int64_t low = 0, high = -1;
  for (const Part& part : parts) {
    for (int lane = 0; lane < kWidth<V>; ++lane) {
      total += part.total[lane];
      low = std::min<int64_t>(low, part.low[lane]), high = std::max<int64_t>(high, part.high[lane]);
    }
  }
  out[0] = high <= INT64_MAX / std::max<int64_t>(length, 1) ? total : INT64_MAX;
  out[1] = low, out[2] = high;
}

// Calls body(begin, end, first, last) for ranges of the counts, whose rows are [first, last).
template <class Count, class Body>
void for_each_share(const Count* counts, int64_t length, int64_t total, int64_t bytes,
                    int max_threads, const Body& body) {
  const Chunks chunks(length, bytes, max_threads);
  if (chunks.count == 1) return body(0, length, 0, total);
  std::vector<uint64_t> starts(chunks.count + 1);
  chunks.for_each([&](int64_t chunk, int64_t begin, int64_t end) {
    starts[chunk + 1] = std::accumulate(counts + begin, counts + end, uint64_t{0});
  });
  for (int64_t chunk = 0; chunk < chunks.count; ++chunk) {
    starts[chunk + 1] = starts[chunk] + std::min(starts[chunk + 1], total - starts[chunk]);
  }
  chunks.for_each([&](int64_t chunk, int64_t begin, int64_t end) {
    body(begin, end, starts[chunk], starts[chunk + 1]);
  });
}

inline void require_total(const int64_t* summary, int64_t total) {
  if (summary[0] != total || summary[1] < 0) {
    throw std::runtime_error("nzpass: the total does not match the counts");
  }
}

// Writes element(outer index, i) counts[i] times, for each outer index.
template <class T, class Count, class Element>
void repeat_elements(const int64_t* summary, const Count* counts, T* out, int64_t outer,
                     int64_t length, int64_t total, int max_threads, const Element& element) {
  require_total(summary, total);
  const int64_t bytes = outer * total * sizeof(T);
  prepare_pages(out, bytes);
  for_each_share(counts, length, total, bytes, max_threads,
                 [=](int64_t begin, int64_t end, int64_t first, int64_t last) {
    for (int64_t index = 0; index < outer; ++index) {
      T *next = out + index * total + first, *const limit = out + index * total + last;
      const Element own = element;
      const Count* own_counts = counts;
      _Pragma("GCC unroll 4")
      for (int64_t i = begin; i < end; ++i) next = fill_run<T>(next, limit, own_counts[i], own(index, i));
    }
  });
}

template <class Count>
void repeat_numbers(const int64_t* summary, const Count* counts, Count* out, int64_t length,
                    int64_t total, int max_threads) {
  repeat_elements(summary, counts, out, 1, length, total, max_threads,
                  [](int64_t, int64_t i) { return Count(i); });
}

// The source is [outer][length][row_bytes], contiguous. Bytes is `row_bytes` if that is the size
// of an integer, and otherwise 0.
template <int Bytes, class Count>
void repeat_rows(const int64_t* summary, const Count* counts, const void* source, void* out,
                 int64_t outer, int64_t length, int64_t row_bytes, int64_t total, int max_threads) {
  const char* rows = static_cast<const char*>(source);
  if constexpr (Bytes > 0) {
    using T = Unsigned<Bytes>;
    repeat_elements(summary, counts, static_cast<T*>(out), outer, length, total, max_threads,
                    [=](int64_t index, int64_t i) { return read<T>(rows + (index * length + i) * Bytes); });
  } else {
    require_total(summary, total);
    const int64_t bytes = outer * total * row_bytes;
    if (bytes == 0) return;
    prepare_pages(out, bytes);
    for_each_share(counts, length, total, bytes, max_threads,
                   [=](int64_t begin, int64_t end, int64_t first, int64_t last) {
      for (int64_t index = 0; index < outer; ++index) {
        char* to = static_cast<char*>(out) + index * total * row_bytes;
        for (int64_t i = begin, row = first; i < end; ++i) {
          const char* from = rows + (index * length + i) * row_bytes;
          const int64_t stop = row + std::min<uint64_t>(counts[i], last - row);
          for (; row < stop; ++row) std::memcpy(to + row * row_bytes, from, row_bytes);
        }
      }
    });
  }
}

// One thread adds in order, so sums of weights round as eager's do.
template <class Bin, class T, class Weight>
void histogram(const Bin* bins, T* __restrict__ out, int64_t length, int64_t size, const Weight& weight) {
  prepare_pages(out, size * sizeof(T));
  std::fill_n(out, size, 0);
  in_batches(0, length, [=](int64_t i) { return uint64_t(bins[i]); }, [=](int64_t i, uint64_t bin) {
    if (bin < uint64_t(size)) out[bin] += weight(i);
  });
}

}  // namespace nzpass
#endif
