// sort: a counting sort for a narrow range of integers, and otherwise a stable radix sort.
#ifndef NZPASS_SORT_H
#define NZPASS_SORT_H

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

namespace nzpass {

template <class T>
using SortKey = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// An unsigned number that orders as the value does, with -0.0 as 0.0 and every NaN last.
template <class T>
NZPASS_INLINE SortKey<T> sort_key(T value) {
  using Key = SortKey<T>;
  constexpr Key sign = Key{1} << (8 * sizeof(Key) - 1);
  if constexpr (std::is_integral_v<T>) {
    return Key(value) ^ sign;
  } else {
    using Wide = std::conditional_t<sizeof(T) == 8, double, float>;
    const Wide wide = value, infinity = INFINITY;
    const Key bits = read<Key>(&wide), magnitude = bits & ~sign, negative = -Key(bits >= sign);
    const Key key = sign + ((magnitude ^ negative) - negative);
    return key | -Key(magnitude > read<Key>(&infinity));
  }
}

template <class T>
std::unique_ptr<T[]> scratch(int64_t size) {
  std::unique_ptr<T[]> buffer(new T[size]);
  prepare_pages(buffer.get(), size * sizeof(T));
  return buffer;
}

// Scratch that for a short row is on the stack.
struct Words {
  uint64_t few[kRankSortLength];
  const std::unique_ptr<uint64_t[]> many;
  uint64_t* const data;

  explicit Words(int64_t size) : many(size > kRankSortLength ? scratch<uint64_t>(size) : nullptr), data(many ? many.get() : few) {}
};

template <class Key>
struct KeyRange {
  Key low, high, differing;  // the last has the bits in which some keys differ
};

template <class KeyAt>
auto key_range(int64_t length, const KeyAt& key, int max_threads) {
  const auto first = key(0);
  using Range = KeyRange<std::decay_t<decltype(first)>>;
  const auto range_of = [&](int64_t i, int64_t end) __attribute__((noinline)) {
    Range own{first, first, 0};
    for (; i < end; ++i) {
      const auto next = key(i);
      own = {std::min(own.low, next), std::max(own.high, next), own.differing | (next ^ first)};
    }
    return own;
  };
  const Chunks chunks(length, length * sizeof first, max_threads);
  if (chunks.count == 1) return range_of(0, length);
  std::vector<Range> parts(chunks.count);
  chunks.for_each([&](int64_t chunk, int64_t begin, int64_t end) { parts[chunk] = range_of(begin, end); });
  return std::accumulate(parts.begin(), parts.end(), parts[0], [](Range a, Range b) {
    return Range{std::min(a.low, b.low), std::max(a.high, b.high), a.differing | b.differing};
  });
}

// Calls body(begin, end) for each chunk, after moving its ends on while continues(end).
template <class Continues, class Body>
void for_whole_runs(const Chunks& chunks, const Continues& continues, const Body& body) {
  if (chunks.count == 1) return body(0, chunks.items);
  std::vector<int64_t> starts(chunks.count + 1, chunks.items);
  for (int64_t chunk = 0, at = 0; chunk < chunks.count; starts[chunk++] = at) {
    at = std::max(at, chunk * (chunks.items / chunks.count));
    while (at > 0 && at < chunks.items && continues(at)) ++at;
  }
  chunks.for_each([&](int64_t chunk, int64_t, int64_t) { body(starts[chunk], starts[chunk + 1]); });
}

// One stable pass, which orders the items by a digit below `digits`.
template <class Item, class Digit>
void distribute(const Item* from, Item* to, const Chunks& chunks, int64_t digits, const Digit& digit) {
  std::vector<int64_t> places(chunks.count * digits);
  chunks.for_each([&](int64_t chunk, int64_t begin, int64_t end) {
    int64_t* __restrict__ own = places.data() + chunk * digits;
    in_batches(begin, end, [=](int64_t i) { return digit(from[i]); }, [=](int64_t, auto d) { ++own[d]; });
  });
  for (int64_t d = 0, total = 0; d < digits; ++d) {
    for (int64_t chunk = 0; chunk < chunks.count; ++chunk) {
      total += std::exchange(places[chunk * digits + d], total);
    }
  }
  chunks.for_each([&](int64_t chunk, int64_t begin, int64_t end) {
    int64_t* __restrict__ own = places.data() + chunk * digits;
    const Digit digit_of = digit;
    Item* const out = to;
    const Item *item = from + begin, *last = from + end;
    for (; item + kBatch <= last; item += kBatch) {
      Item batch[kBatch];  // as in_batches does, with one more step
      int64_t at[kBatch];
      NZPASS_UNROLL
      for (int n = 0; n < kBatch; ++n) batch[n] = item[n], at[n] = digit_of(item[n]);
      NZPASS_UNROLL
      for (int n = 0; n < kBatch; ++n) at[n] = own[at[n]]++;
      NZPASS_UNROLL
      for (int n = 0; n < kBatch; ++n) {
        out[at[n]] = batch[n];
        // Asks for the bucket's next cache line, which gains only where a line holds few items.
        if (sizeof(Item) == 8) __builtin_prefetch((char*)(out + at[n]) + 64, 1);
      }
    }
    for (; item < last; ++item) out[own[digit_of(*item)]++] = *item;
  });
}

// Keys of up to three digits are sorted a digit at a time. Wider ones are sorted by their first
// two, which mostly tell them apart, and then each run that is still out of order by itself.
template <class Item, class KeyOf>
void radix_sort(Item* items, Item* spare, int64_t length, const KeyOf& key, int max_threads) {
  if (length <= kInsertionLength) {
    for (int64_t i = 1, j; i < length; ++i) {
      const Item item = items[i];
      for (j = i; j > 0 && key(item) < key(items[j - 1]); --j) items[j] = items[j - 1];
      items[j] = item;
    }
    return;
  }
  if (std::is_sorted(items, items + length, [&](Item a, Item b) { return key(a) < key(b); })) return;
  const auto range = key_range(length, [&](int64_t i) { return key(items[i]); }, max_threads);
  const auto low = range.low;
  const int constant = __builtin_ctzll(range.differing);
  const int bits = 64 - __builtin_clzll(range.high - low) - constant;
  const int most = std::min(kDigitBits, 62 - __builtin_clzll(length));
  const bool whole = bits <= 3 * most;
  const int passes = whole ? ceil_div(bits, most) : 2, width = whole ? ceil_div(bits, passes) : most;
  const int skipped = constant + (whole ? 0 : bits - 2 * most);

  const Chunks chunks(length, length * sizeof(Item), max_threads);
  for (int pass = 0; pass < passes; ++pass) {
    const int shift = skipped + pass * width, mask = (1 << width) - 1;
    distribute(pass % 2 ? spare : items, pass % 2 ? items : spare, chunks, mask + 1,
               [=](Item item) { return (key(item) - low) >> shift & mask; });
  }
  if (passes % 2) {
    chunks.for_each([=](int64_t, int64_t begin, int64_t end) { std::copy(spare + begin, spare + end, items + begin); });
  }
  if (whole) return;

  const auto continues = [=](int64_t i) {
    return (key(items[i]) - low) >> skipped == (key(items[i - 1]) - low) >> skipped;
  };
  for_whole_runs(chunks, continues, [&](int64_t begin, int64_t end) __attribute__((noinline)) {
    for (int64_t i = begin + 1; i < end; ++i) {
      if (key(items[i - 1]) <= key(items[i])) continue;
      int64_t first = i - 1;
      while (first > begin && continues(first)) --first;
      while (i < end && continues(i)) ++i;
      radix_sort(items + first, spare + first, i - first, key, 1);
    }
  });
}

// The values lie from `low` to `low + span - 1`, and there are fewer than 2^32.
template <class T>
void counting_sort(const T* values, T* out, int64_t length, T low, int64_t span) {
  std::vector<uint32_t> counts(span);
  in_batches(0, length, [&](int64_t i) { return &counts[values[i] - low]; }, [](int64_t, uint32_t* count) { ++*count; });
  T* const end = out + length;
  for (int64_t i = 0; i < span; ++i) out = fill_run<T>(out, end, counts[i], low + i);
}

// Sorts up to kRankSortLength numbers that all differ, by counting those below each. It has no
// branch to mispredict.
inline void rank_sort(uint64_t* items, int64_t length) {
  using V = Vector<uint64_t>;
  uint64_t copy[kRankSortLength + kWidth<V>];
  std::fill_n(std::copy_n(items, length, copy), kWidth<V>, 0);
  for (int64_t i = 0; i < length; i += kWidth<V>) {
    const V own = read<V>(copy + i);
    V below = {};
    _Pragma("GCC unroll 4")
    for (int64_t j = 0; j < length; ++j) below -= (V)(own > copy[j]);
    for (int lane = 0; lane < kWidth<V> && i + lane < length; ++lane) items[below[lane]] = own[lane];
  }
}

constexpr uint64_t kFirstOfKey = uint64_t{1} << 63;

// Sorts positions by their keys, as words that hold a position below as much of its key as fits.
// Positions that this leaves tied are sorted by the next bits.
template <bool Marked, class KeyAt>
struct PositionSort {
  const KeyAt key;
  const uint64_t low;  // the least key
  const int shift;     // the bits of a position

  // The keys differ only in their last `bits`. The `words` hold the positions, unless they are `all`.
  __attribute__((noinline)) void sort(uint64_t* words, uint64_t* spare, int64_t length, int bits, bool all, int max_threads) const {
    const int shift = this->shift, left = std::max(bits + shift - 64, 0);
    const uint64_t position = ~(~uint64_t{0} << shift), wanted = ~uint64_t{0} >> (64 - bits);
    parallel(length, 16 * length, max_threads, [&](int64_t begin, int64_t end) {
      const auto word = [=, key = key, low = low](uint64_t at) { return ((key(at) - low) & wanted) >> left << shift | at; };
      for (int64_t i = begin; i < end; ++i) words[i] = word(all ? i : words[i] & position);
    });
    if (length > kBatch && length <= kRankSortLength) {
      rank_sort(words, length);
    } else {
      radix_sort(words, spare, length, [=](uint64_t word) { return word >> shift; }, max_threads);
    }
    const auto continues = [=](int64_t i) { return (words[i] ^ words[i - 1]) >> shift == 0; };
    for_whole_runs(Chunks(length, 8 * length, max_threads), continues, [=, key = key, self = this](int64_t i, int64_t end) {
      const auto marked = [=](uint64_t word, bool first) { return (word & position) | (Marked && first) * kFirstOfKey; };
      uint64_t last = i < end ? ~words[i] : 0, last_key = 0;
      for (; !left && i < end; ++i) {
        const uint64_t word = words[i];
        words[i] = marked(word, (word ^ last) >> shift), last = word;
      }
      // Most ties are of equal keys, so this branches only at those that are out of order.
      for (int64_t run = i; i < end; ++i) {
        const uint64_t word = words[i];
        const bool tied = (word ^ last) >> shift == 0, ties = (word ^ words[std::min(i + 1, end - 1)]) >> shift == 0;
        const uint64_t own = key(word & position & -uint64_t(tied | ties));
        run += (i - run) * !tied, words[i] = marked(word, !tied | (own != last_key));
        if (tied & (own < last_key)) {
          while (i + 1 < end && (words[i + 1] ^ word) >> shift == 0) ++i;
          self->sort(words + run, spare + run, i + 1 - run, left, false, 1);
        }
        last = word, last_key = own;
      }
    });
  }
};

// Writes the numbers below `length` in the stable order of key(i). If `Marked`, the first of each
// key also has the bit kFirstOfKey.
template <bool Marked = false, class KeyAt>
void argsort(int64_t length, const KeyAt& key, uint64_t* order, int max_threads) {
  if (length == 0) return;
  uint64_t low = 0, span = UINT32_MAX;
  if constexpr (sizeof key(0) == 8) {
    const auto range = key_range(length, key, max_threads);
    low = range.low, span = (range.high - low) | 1;
  }
  const PositionSort<Marked, KeyAt> sorter{key, low, 64 - __builtin_clzll(length)};
  sorter.sort(order, Words(length).data, length, 64 - __builtin_clzll(span), true, max_threads);
}

// Sorts the values alone, in rising order. It declines if equal ones may differ, as zeros do.
template <class T>
bool sort_values(const T* values, T* out, int64_t length, int max_threads) {
  using Key = SortKey<T>;
  if constexpr (std::is_integral_v<T>) {
    const auto key = [](T value) { return sort_key(value); };
    const auto range = key_range(length, [&](int64_t i) { return key(values[i]); }, max_threads);
    const uint64_t span = range.high - range.low;
    if (span < uint64_t(std::min(kCountingSpan, 4 * length)) && length <= UINT32_MAX) {
      counting_sort(values, out, length, T(range.low ^ key(0)), span + 1);
    } else {
      std::copy_n(values, length, out);
      radix_sort(out, scratch<T>(length).get(), length, key, max_threads);
    }
    return true;
  } else if constexpr (std::is_floating_point_v<T>) {
    constexpr Key sign = Key{1} << (8 * sizeof(Key) - 1);
    const auto keys = scratch<Key>(2 * length);
    using V = Vector<Key>;
    // The last vector overlaps the one before, since there are more than kRankSortLength.
    const auto for_vectors = [&](const auto& body) {
      parallel(ceil_div(length, kWidth<V>), 2 * length * sizeof(T), max_threads, [&](int64_t i, int64_t end) {
        for (; i < end; ++i) body(std::min<int64_t>(i * kWidth<V>, length - kWidth<V>));
      });
    };
    std::atomic<bool> special = false;
    for_vectors([&special, values, to = keys.get()](int64_t i) {
      const V bits = read<V>(values + i);
      const auto numbers = (Vector<T>)bits;
      if (lane_bits((bits == sign) | (numbers != numbers))) special.store(true, std::memory_order_relaxed);
      write(to + i, bits ^ (-(bits >> (8 * sizeof(Key) - 1)) | sign));
    });
    if (special) return false;
    radix_sort(&keys[0], &keys[length], length, [](Key key) { return key; }, max_threads);
    for_vectors([out, from = keys.get()](int64_t i) {
      const V own = read<V>(from + i);
      write(out + i, own ^ (((own >> (8 * sizeof(Key) - 1)) - 1) | sign));
    });
    return true;
  }
  return false;
}

// Writes the values in stable order, or their positions. It is tuned for short `Rows` too, if
// asked, which takes twice as long to compile.
template <bool Positions, bool Descending = false, bool Rows = false, class Stored, class Out>
void sort(const Stored* data, Out* out, int64_t length, int max_threads) {
  if (length == 0) return;
  using T = std::conditional_t<std::is_same_v<Stored, bool>, uint8_t, Stored>;
  const T* values = reinterpret_cast<const T*>(data);
  prepare_pages(out, length * sizeof(Out));
  constexpr bool always = !Positions && !Rows && std::is_integral_v<T>;
  if constexpr (!Positions) {
    if ((always || length > kRankSortLength) && sort_values(values, reinterpret_cast<T*>(out), length, max_threads)) {
      if (Descending) std::reverse(out, out + length);
      return;
    }
  }
  if constexpr (!always) {
    const auto key = [=](int64_t i) { return Descending ? ~sort_key(values[i]) : sort_key(values[i]); };
    if constexpr (Positions) {
      argsort(length, key, reinterpret_cast<uint64_t*>(out), max_threads);
    } else {
      Words order(length);
      argsort(length, key, order.data, max_threads);
      for (int64_t rank = 0; rank < length; ++rank) out[rank] = data[order.data[rank]];
    }
  }
}

}  // namespace nzpass
#endif
