// Runs the C++ kernels against plain loops, with every buffer ending at a guard page.
// tests/test_safety.py builds it with sanitizers, for each instruction set.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <set>

#include "all_kernels.h"

using namespace nzpass;

#define REQUIRE(condition) \
  if (!(condition)) std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)

std::mt19937_64 draw(0);

// It ends at a page that cannot be touched. What precedes it is checked on release.
template <class T>
struct Buffer {
  size_t room;
  char* mapping;
  T* data;

  explicit Buffer(int64_t size) {
    const size_t page = sysconf(_SC_PAGESIZE);
    room = ceil_div(size * sizeof(T) + 1, page) * page;
    mapping = (char*)mmap(nullptr, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
    mprotect(mapping, room, PROT_READ | PROT_WRITE);
    std::memset(mapping, 1, room);
    data = (T*)(mapping + room) - size;
  }
  ~Buffer() {
    REQUIRE(std::all_of(mapping, (char*)data, [](char c) { return c == 1; }));
    munmap(mapping - sysconf(_SC_PAGESIZE), room + 2 * sysconf(_SC_PAGESIZE));
  }
  T& operator[](int64_t i) const { return data[i]; }
};

const Dims<1> kOne{{1}, {0}};
int64_t selection_size(int64_t n) { return 17 * ceil_div(n, kBlock) + 1; }

template <class T>
void check_selections(int64_t n, double density, int run) {
  constexpr int W = kVectorBytes / sizeof(T), B = sizeof(T);
  Buffer<T> x(n);
  std::vector<int64_t> kept;
  bool keep = false;
  for (int64_t i = 0; i < n; ++i) {
    if (draw() % run == 0) keep = draw() % 1000 < density * 1000;
    x[i] = keep ? 1 + i % 100 : 0;
    if (x[i]) kept.push_back(i);
  }
  const int64_t count = kept.size();
  const auto nonzero = [](auto in) NZPASS_LAMBDA { return ne(load<W>(in), Vector<T, W>{}); };
  Buffer<int64_t> selection(selection_size(n));
  scan<W>(selection.data, n, 0, nonzero, Strided<T, 1>(x.data, {{n}, {1}}));
  REQUIRE(selection[selection_size(n) - 1] == count);

  Buffer<bool> mask(n);
  unpack(selection.data, mask.data, n, 0);
  for (int64_t i = 0; i < n; ++i) REQUIRE(mask[i] == (x[i] != 0));

  const auto negate = [](T* values, int64_t size) {
    using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    for (int64_t i = 0; i < ceil_div(size, kWord) * kWord; ++i) values[i] = Wide(0) - Wide(values[i]);
  };
  for (int64_t room : {int64_t{-1}, int64_t{0}, count / 2, count, count + kChunkBytes}) {
    Buffer<int64_t> own(selection_size(n));
    Buffer<T> packed(std::max<int64_t>(room, 0));
    nzpass::select<W>(own.data, n, x.data, packed.data, room, 0, 0, nonzero, negate, Strided<T, 1>(x.data, {{n}, {1}}));
    REQUIRE(room < 0 ? !own[0] || std::abs(own[0] - count) < n / 40 : std::equal(own.data, own.data + selection_size(n), selection.data));
    for (int64_t i = 0; room >= count && i < room; ++i) REQUIRE(packed[i] == (i < count ? T(-x[kept[i]]) : 0));
  }

  const Dims<1> flat{{n}, {B}};
  for (int64_t size : {count, count / 2, count + 3}) {
    Buffer<T> packed(size), full(n);
    Buffer<int64_t> positions(size);
    move<Direction::compress, true, B>(selection.data, x.data, packed.data, size, kOne, flat, kOne, 0);
    coordinates<true>(selection.data, positions.data, size, -1, {n}, 0);
    clear(full.data, n * B, 0);
    move<Direction::expand, true, B>(selection.data, full.data, packed.data, size, kOne, flat, kOne, 0);
    for (int64_t i = 0; i < size; ++i) {
      REQUIRE(i < count ? packed[i] == x[kept[i]] && positions[i] == kept[i] : !packed[i] && positions[i] == -1);
    }
    for (int64_t i = 0; i < n; ++i) REQUIRE(full[i] == (size < count && i >= kept[size] ? 0 : x[i]));
  }

  // The same elements as a matrix, and as its transpose.
  for (int64_t width : {3, 64, 129}) {
    if (n == 0 || n % width) continue;
    const int64_t height = n / width;
    Buffer<int64_t> pairs(2 * count), across(selection_size(n));
    coordinates<false>(selection.data, pairs.data, count, 0, {height, width}, 0);
    for (int64_t i = 0; i < count; ++i) REQUIRE(pairs[i] * width + pairs[count + i] == kept[i]);
    Buffer<T> packed(count);
    scan<W>(across.data, n, 0, nonzero, Strided<T, 2>(x.data, {{width, height}, {1, width}}));
    move<Direction::compress, false, B>(across.data, x.data, packed.data, count, kOne,
                                        Dims<2>{{width, height}, {B, width * B}}, kOne, 0);
    for (int64_t i = 0, rank = 0; i < n; ++i) {
      if (const T value = x[i % height * width + i / height]) REQUIRE(packed[rank++] == value);
    }
  }

  if constexpr (B >= 4) {
    const auto doubled = [](auto in) NZPASS_LAMBDA { return add(load<W>(in), load<W>(in)); };
    const auto source = rows<Direction::compress, B>(x.data, flat, kOne);
    const T largest = n ? 2 * *std::max_element(x.data, x.data + n) : 0;
    Buffer<T> twice(count);
    compress_map<W>(selection.data, twice.data, count, n, 1, 0, doubled, source);
    for (int64_t i = 0; i < count; ++i) REQUIRE(twice[i] == 2 * x[kept[i]]);
    for (int64_t unpacked_from : {24, 1025}) {
      Buffer<T> result(1), mapped(n);
      reduce<W, Reduction::amax, T>(selection.data, result.data, n, 1, unpacked_from, 0, 0, doubled, source);
      REQUIRE(result[0] == largest);
      clear(mapped.data, n * B, 0);
      map<W>(selection.data, rows<Direction::expand, B>(mapped.data, flat, kOne), n, 1, unpacked_from, 0, doubled, source);
      for (int64_t i = 0; i < n; ++i) REQUIRE(mapped[i] == 2 * x[i]);
      reduce_all<W, Reduction::sum, T>(result.data, n, 0, 0, doubled, Strided<T, 1>(x.data, {{n}, {1}}));
      REQUIRE(result[0] == T(2 * std::accumulate(x.data, x.data + n, 0.0)));
    }
  }
}

template <class T>
void check_sets(int64_t n, uint64_t spread, int64_t members) {
  constexpr int W = kVectorBytes / sizeof(T);
  Buffer<T> x(n), sorted(n);
  Buffer<int64_t> order(n), selection(selection_size(n));
  for (int64_t i = 0; i < n; ++i) x[i] = T(int64_t((draw() % 5000 - 2500) * spread));
  members = std::min(members, n);
  const Set<T, -1> set(x.data + n - members, members, n);
  const std::set<T> wanted(x.data + n - members, x.data + n);
  scan<W>(selection.data, n, 0, [&](auto in) NZPASS_LAMBDA { return set.holds(load<W>(in)); },
          Strided<T, 1>(x.data, {{n}, {1}}));
  for (int64_t i = 0; i < n; ++i) REQUIRE((uint64_t(selection[i / 64]) >> i % 64 & 1) == wanted.count(x[i]));

  nzpass::sort<false>(x.data, sorted.data, n, 0);
  nzpass::sort<true>(x.data, order.data, n, 0);
  REQUIRE(std::is_sorted(sorted.data, sorted.data + n));
  for (int64_t i = 0; i < n; ++i) REQUIRE(x[order[i]] == sorted[i]);
  scan<W>(selection.data, n, 0, [](auto a, auto b) NZPASS_LAMBDA { return ne(load<W>(a), load<W>(b)); },
          Strided<T, 1>(sorted.data, {{n}, {1}}), Previous<T>(sorted.data));
  REQUIRE(selection[selection_size(n) - 1] == std::unique(sorted.data, sorted.data + n) - sorted.data);
}

// Keys that span 64 bits, of which many agree in all those that fit beside a position.
void check_tied_keys(int64_t n, int64_t prefixes, int64_t endings) {
  Buffer<int64_t> x(n), order(n), ranks(n + 1);
  for (int64_t i = 0; i < n; ++i) x[i] = (draw() % prefixes * 0x9e3779b97f4a7c15) ^ draw() % endings;
  std::vector<int64_t> wanted(n);
  std::iota(wanted.begin(), wanted.end(), 0);
  std::stable_sort(wanted.begin(), wanted.end(), [&](int64_t a, int64_t b) { return x[a] < x[b]; });
  nzpass::sort<true>(x.data, order.data, n, 0);
  REQUIRE(std::equal(wanted.begin(), wanted.end(), order.data));
  group(x.data, ranks.data, n, 1, 0);
  int64_t distinct = 0;
  for (int64_t i = 0; i < n; ++i) {
    distinct += i == 0 || x[wanted[i]] != x[wanted[i - 1]];
    REQUIRE(ranks[wanted[i]] == distinct - 1);
  }
  REQUIRE(ranks[n] == distinct);
}

void check_counts(int64_t n, int64_t most) {
  Buffer<int64_t> counts(n), summary(3);
  Buffer<char> source(3 * n);
  for (int64_t i = 0; i < n; ++i) counts[i] = draw() % most, source[3 * i] = i % 100;
  tally(counts.data, summary.data, n, 0);
  const int64_t total = summary[0];
  REQUIRE(total == std::accumulate(counts.data, counts.data + n, int64_t{0}));
  Buffer<int64_t> numbers(total), bins(most / 2);
  Buffer<char> repeated(3 * total);
  const auto run = [&] {
    repeat_numbers(summary.data, counts.data, numbers.data, n, total, 0);
    repeat_rows<0>(summary.data, counts.data, source.data, repeated.data, 1, n, 3, total, 0);
    histogram(counts.data, bins.data, n, most / 2, [](int64_t) { return 1; });
  };
  run();
  for (int64_t i = 0, row = 0; i < n; ++i) {
    for (int64_t k = 0; k < counts[i]; ++k, ++row) REQUIRE(numbers[row] == i && repeated[3 * row] == i % 100);
  }
  REQUIRE(bins[0] == std::count(counts.data, counts.data + n, 0));
  // Counts that belie their tally.
  for (int64_t i = 0; i < n; ++i) counts[i] = draw() >> draw() % 64;
  run();
}

// With only the last fifth selected, every thread has as much to do as any other, to a few tiles.
void check_shares() {
  constexpr int W = kVectorBytes / 4;
  constexpr int64_t n = 5 << 20, count = n / 5;
  Buffer<float> x(n), packed(count);
  Buffer<int64_t> selection(selection_size(n));
  for (int64_t i = 0; i < n; ++i) x[i] = i < n - count ? 0 : i;
  int threads = 0;
#pragma omp parallel
#pragma omp single
  threads = omp_get_num_threads();
  std::vector<int64_t> done(threads);
  const auto require_even = [&](int64_t total) {
    for (int64_t& own : done) REQUIRE(std::abs(std::exchange(own, 0) - total / threads) <= 2 * kTile);
  };
  const auto values = [&](auto in) NZPASS_LAMBDA { return done[omp_get_thread_num()] += W, load<W>(in); };
  const auto nonzero = [&](auto in) NZPASS_LAMBDA { return ne(values(in), Vector<float, W>{}); };
  const Strided<float, 1> source(x.data, {{n}, {1}});
  scan<W>(selection.data, n, 0, nonzero, source);
  require_even(n);
  compress_map<W>(selection.data, packed.data, count, n, 1, 0, values, rows<Direction::compress, 4>(x.data, Dims<1>{{n}, {4}}, kOne));
  if (threads == omp_get_max_threads()) require_even(count);
  if (threads == 1) return;

  // The thread with the first chunk stalls until the last value is in place: none may wait for it.
  std::atomic<bool> stalled = false;
  const auto stalling = [&](auto in) NZPASS_LAMBDA {
    if (in == x.data && !stalled.exchange(true)) {
      for (int waited = 0; *(volatile float*)&packed[count - 1] != x[n - 1]; ++waited) {
        REQUIRE(waited < 60'000);
        usleep(1000);
      }
    }
    return ne(load<W>(in), Vector<float, W>{});
  };
  packed[count - 1] = 0;
  nzpass::select<W>(selection.data, n, x.data, packed.data, count, 0, 0, stalling, [](auto...) {}, source);
  REQUIRE(stalled && std::equal(packed.data, packed.data + count, x.data + n - count));
}

// Takes the number of threads to ask for, and whether to run the sizes at which they all join.
int main(int, char** arguments) {
  omp_set_num_threads(std::atoi(arguments[1]));
  std::vector<int64_t> sizes = {0, 1, 2, 3, 192, 129 * 64 * 3};
  for (int64_t edge : {8, 16, 32, 64, 1024, 2048, 4096}) sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  if (std::atoi(arguments[2])) sizes = {32767, 32768, 49153, 129 * 64 * 33};
  for (int64_t n : sizes) {
    for (auto [density, run] : {std::pair{0.0, 1}, {0.004, 1}, {0.04, 1}, {0.5, 1}, {0.5, 300}, {0.95, 1}, {1.0, 1}}) {
      check_selections<uint8_t>(n, density, run), check_selections<int16_t>(n, density, run);
      check_selections<float>(n, density, run), check_selections<int64_t>(n, density, run);
    }
    check_sets<int64_t>(n, 1, 5), check_sets<int64_t>(n, 3, 300), check_sets<float>(n, 7, 300);
    check_sets<int64_t>(n, 0x9e3779b97f4a7c15, 300), check_sets<int32_t>(n, 800'001, 20);
    check_tied_keys(n, 3, 1000), check_tied_keys(n, n / 5 + 1, 3), check_tied_keys(n, 1 << 30, 1);
    check_counts(n, 4), check_counts(n, 20);
  }
  if (std::atoi(arguments[2])) check_shares();
  std::puts("all agree");
}
