// What every kernel shares: the selection's format, strided addressing and threads.
#ifndef NZPASS_COMMON_H
#define NZPASS_COMMON_H

#include <numeric>
#include <stdexcept>
#include <utility>

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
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

  Selection(const int64_t* data, int64_t length)
      : length(length),
        blocks(ceil_div(length, kBlock)),
        words(reinterpret_cast<const uint64_t*>(data)),
        starts(data + blocks * kBlockWords) {}

  // How many of `size` packed rows are selected ones. Unless they are padded, all have to be.
  int64_t used(int64_t size, bool padded) const {
    if (!padded && starts[blocks] != size) {
      throw std::runtime_error("nzpass: the count does not match the selection");
    }
    return std::clamp<int64_t>(starts[blocks], 0, size);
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

// Asks for the word of elements that comes a page later: a processor's own prefetcher stops at the
// end of a page. An operand that is not in memory has nothing to ask for.
template <class Operand>
NZPASS_INLINE void read_ahead(const Operand& from) {
  if constexpr (std::is_pointer_v<Operand>) {
    NZPASS_UNROLL
    for (size_t at = 0; at < kWord * sizeof *from; at += 64) __builtin_prefetch((const char*)from + at + 4096);
  }
}

// Calls use(i, find(i)) for each i in order, but finds a few before it uses any. Where a processor
// may not guess that a load misses the earlier stores, as in many virtual machines, a load waits
// for their addresses. So a loop that stores where the data says would run one load at a time.
template <class Find, class Use>
NZPASS_INLINE void in_batches(int64_t i, int64_t end, const Find find, const Use use) {
  for (; i + kBatch <= end; i += kBatch) {
    decltype(find(i)) found[kBatch];
    NZPASS_UNROLL
    for (int n = 0; n < kBatch; ++n) found[n] = find(i + n);
    NZPASS_UNROLL
    for (int n = 0; n < kBatch; ++n) use(i + n, found[n]);
  }
  for (; i < end; ++i) use(i, find(i));
}

// Faulting in a fresh result 4 KiB at a time takes longer than filling it. So this asks for huge
// pages, and has the rest mapped in one call. Both are only advice. It says whether they were fresh.
inline bool prepare_pages(const void* data, int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < kPrepareBytes) return false;
  constexpr uintptr_t huge = 2 << 20;
  constexpr int populate_write = 23;  // Linux 5.14; older headers lack the name
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t begin = ceil_div(reinterpret_cast<uintptr_t>(data), page) * page;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / page * page;
  unsigned char resident = 1;
  mincore(reinterpret_cast<void*>(end - 2 * page), page, &resident);
  if (resident & 1) return false;
  const auto advise = [](uintptr_t from, uintptr_t to, int advice) {
    if (from < to) madvise(reinterpret_cast<void*>(from), to - from, advice);
  };
  const uintptr_t first = std::min<uintptr_t>(ceil_div(begin, huge) * huge, end);
  const uintptr_t last = std::max(end / huge * huge, first);
  advise(first, last, MADV_HUGEPAGE);
  advise(begin, first, populate_write);
  advise(last, end, populate_write);
  return true;
#endif
  return false;
}

// How many threads `items` are worth. `bytes` estimates the memory traffic of all of them, and
// `max_threads` is 0 for no limit.
inline int64_t threads_for(int64_t items, int64_t bytes, int max_threads) {
  return std::clamp<int64_t>(std::min(items, bytes / kGrainBytes), 1,
                             max_threads > 0 ? max_threads : omp_get_max_threads());
}

// Calls body(begin, end) on disjoint ranges that cover [0, items), on torch's OpenMP threads.
template <class Body>
void parallel(int64_t items, int64_t bytes, int max_threads, const Body& body) {
  // Inlined twice, the body would take twice as long to compile.
  const auto run = [&](int64_t begin, int64_t end) __attribute__((noinline)) {
    if (begin < end) body(begin, end);
  };
  const int64_t tasks = threads_for(items, bytes, max_threads);
  if (tasks < 2 || omp_get_max_threads() < 2) return run(0, items);
#ifdef __clang__
  // No thread asks for its number: clang's runtime makes the team, and torch's would answer.
  const int64_t share = ceil_div(items, tasks);
#pragma omp parallel for schedule(static) num_threads(omp_get_max_threads())
  for (int64_t task = 0; task < tasks; ++task) {
    run(task * share, std::min(items, (task + 1) * share));
  }
#else
#pragma omp parallel
  {
    // The runtime may grant fewer threads than its maximum.
    const int64_t share = ceil_div(items, std::min<int64_t>(tasks, omp_get_num_threads()));
    const int64_t begin = omp_get_thread_num() * share;
    run(begin, std::min(items, begin + share));
  }
#endif
}

// Writes zeros, perhaps to fresh pages.
inline void clear(void* data, int64_t bytes, int max_threads) {
  prepare_pages(data, bytes);
  parallel(bytes, bytes, max_threads, [=](int64_t begin, int64_t end) {
    std::memset(static_cast<char*>(data) + begin, 0, end - begin);
  });
}

// A split of [0, items) that stays the same from one parallel step to the next.
struct Chunks {
  int64_t items, count;

  Chunks(int64_t items, int64_t bytes, int max_threads)
      : items(items), count(threads_for(items, bytes, max_threads)) {}

  // Calls body(chunk, begin, end) for each chunk.
  template <class Body>
  void for_each(const Body& body) const {
    const int64_t share = ceil_div(items, count);
    parallel(count, count * kGrainBytes, 0, [&](int64_t chunk, int64_t end) {
      for (; chunk < end; ++chunk) {
        body(chunk, std::min(chunk * share, items), std::min((chunk + 1) * share, items));
      }
    });
  }
};

}  // namespace nzpass
#endif
