// What every kernel shares: the selection's format, strided addressing and threads.
#ifndef NZPASS_COMMON_H
#define NZPASS_COMMON_H

#include <stdexcept>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace nzpass {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int64_t kWord = 64;
constexpr int64_t kBlock = 1024;
constexpr int64_t kBlockWords = kBlock / kWord;

// A read-only view of a selection; nzpass/ops/selection.py describes the format.
struct Selection {
  int64_t length, blocks;
  const uint64_t* words;
  const int64_t* starts;

  // Kernels size their writes by `count`, so it has to be the number of set bits.
  Selection(const int64_t* data, int64_t length, int64_t count)
      : length(length),
        blocks(ceil_div(length, kBlock)),
        words(reinterpret_cast<const uint64_t*>(data)),
        starts(data + blocks * kBlockWords) {
    if (starts[blocks] != count) {
      throw std::runtime_error("nzpass: the count does not match the selection");
    }
  }
};

// Sizes and strides of some dimensions of a tensor, outermost first.
template <int Rank>
struct Dims {
  int64_t size[Rank], stride[Rank];

  int64_t numel() const {
    int64_t product = 1;
    for (int64_t extent : size) product *= extent;
    return product;
  }
};

// Maps rising row-major positions to offsets. It divides only when it skips a whole row.
template <int Rank>
class Cursor {
  static constexpr int kLast = Rank - 1;
  Dims<Rank> dims_;
  int64_t index_[Rank] = {};
  int64_t row_first_ = 0, row_offset_ = 0;

  void next_row() {
    row_first_ += dims_.size[kLast];
    for (int d = kLast - 1; d >= 0; --d) {
      row_offset_ += dims_.stride[d];
      if (++index_[d] < dims_.size[d]) return;
      row_offset_ -= index_[d] * dims_.stride[d];
      index_[d] = 0;
    }
  }

  void seek(int64_t position) {
    int64_t row = position / dims_.size[kLast];
    row_first_ = row * dims_.size[kLast];
    row_offset_ = 0;
    for (int d = kLast - 1; d >= 0; --d) {
      index_[d] = row % dims_.size[d];
      row /= dims_.size[d];
      row_offset_ += index_[d] * dims_.stride[d];
    }
  }

 public:
  explicit Cursor(const Dims<Rank>& dims) : dims_(dims) {}

  NZPASS_INLINE int64_t offset(int64_t position) {
    if (Rank > 1 && position >= row_end()) {
      if (position < row_end() + dims_.size[kLast]) {
        next_row();
      } else {
        seek(position);
      }
    }
    return row_offset_ + (position - row_first_) * dims_.stride[kLast];
  }

  // The position after the row that holds the last position asked for.
  int64_t row_end() const { return row_first_ + dims_.size[kLast]; }
};

// Faulting in a large result 4 KiB at a time takes longer than filling it. This is only advice.
inline void prefer_huge_pages(const void* data, int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < kHugePageBytes) return;
  constexpr uintptr_t page = 2 << 20;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(data) + page - 1) / page * page;
  const uintptr_t last = (reinterpret_cast<uintptr_t>(data) + bytes) / page * page;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// Calls body(begin, end) on disjoint ranges that cover [0, items), on torch's OpenMP threads.
// `bytes` estimates the memory traffic of all the items. `max_threads` is 0 for no limit.
template <class Body>
void parallel(int64_t items, int64_t bytes, int max_threads, const Body& body) {
  int64_t tasks = std::min(items, bytes / kGrainBytes);
  if (max_threads > 0) tasks = std::min<int64_t>(tasks, max_threads);
  if (tasks < 2 || omp_get_max_threads() < 2) {
    if (items > 0) body(int64_t{0}, items);
    return;
  }
#pragma omp parallel
  {
    // The runtime may grant fewer threads than its maximum.
    const int64_t share = ceil_div(items, std::min<int64_t>(tasks, omp_get_num_threads()));
    const int64_t begin = omp_get_thread_num() * share;
    if (begin < items) body(begin, std::min(items, begin + share));
  }
}

}  // namespace nzpass
#endif
