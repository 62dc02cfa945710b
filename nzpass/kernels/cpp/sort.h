// sort: a counting sort for a narrow range of integers, and otherwise a stable radix sort.
#ifndef NZPASS_SORT_H
#define NZPASS_SORT_H

#include <algorithm>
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

template <class Key>
struct KeyRange {
  Key low, high, differing;  // the last has the bits in which some keys differ
};

template <class KeyAt>
auto key_range(int64_t length, const KeyAt& key) {
  const auto first = key(0);
  KeyRange<std::decay_t<decltype(first)>> range{first, first, 0};
  for (int64_t i = 1; i < length; ++i) {
    const auto own = key(i);
    range = {std::min(range.low, own), std::max(range.high, own), range.differing | (own ^ first)};
  }
  return range;
}

// One stable pass, which orders the items by a digit below `digits`.
template <class Item, class Digit>
void distribute(const Item* from, Item* to, const Chunks& chunks, int64_t digits, const Digit& digit) {
  std::vector<int64_t> places(chunks.count * digits);
  chunks.for_each([&](int64_t chunk, int64_t begin, int64_t end) {
    int64_t* __restrict__ own = places.data() + chunk * digits;
    const Digit digit_of = digit;
    for (const Item* item = from + begin; item < from + end; ++item) ++own[digit_of(*item)];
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
    for (const Item *item = from + begin, *last = from + end; item < last; ++item) {
      out[own[digit_of(*item)]++] = *item;
    }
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
  const auto range = key_range(length, [&](int64_t i) { return key(items[i]); });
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
  if (passes % 2) std::copy_n(spare, length, items);
  if (whole) return;

  const auto continues = [=](int64_t i) {
    return (key(items[i]) - low) >> skipped == (key(items[i - 1]) - low) >> skipped;
  };
  std::vector<int64_t> starts(chunks.count + 1, length);
  chunks.for_each([&](int64_t chunk, int64_t begin, int64_t) {
    while (begin > 0 && begin < length && continues(begin)) ++begin;
    starts[chunk] = begin;
  });
  chunks.for_each([&](int64_t chunk, int64_t, int64_t) {
    const int64_t begin = starts[chunk], end = starts[chunk + 1];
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
  for (int64_t i = 0; i < length; ++i) ++counts[values[i] - low];
  T* const end = out + length;
  for (int64_t i = 0; i < span; ++i) out = fill_run<T>(out, end, counts[i], low + i);
}

// Sorts numbers that all differ, by counting those below each. It has no branch to mispredict.
inline void rank_sort(const uint64_t* items, uint64_t* out, int64_t length) {
  using V = Vector<uint64_t>;
  for (int64_t i = 0; i < length; i += kWidth<V>) {
    const V own = read<V>(items + i);  // up to a vector past the end
    V below = {};
    _Pragma("GCC unroll 4")
    for (int64_t j = 0; j < length; ++j) below -= (V)(own > items[j]);
    for (int lane = 0; lane < kWidth<V> && i + lane < length; ++lane) out[below[lane]] = own[lane];
  }
}

// Calls emit(rank, i) for each i below `length`, in the stable order of key(i).
template <class KeyAt, class Emit>
void argsort(int64_t length, const KeyAt& key, const Emit& emit, int max_threads) {
  if (length == 0) return;
  uint64_t low = 0, span = UINT32_MAX;
  if constexpr (sizeof key(0) == 8) {
    const auto range = key_range(length, key);
    low = range.low, span = range.high - low;
  }
  const int shift = 64 - __builtin_clzll(length);
  if (span >> (64 - shift)) {  // a key and its position do not fit in one word
    struct Item {
      uint64_t key;
      int64_t position;
    };
    const auto items = scratch<Item>(2 * length);
    for (int64_t i = 0; i < length; ++i) items[i] = {key(i), i};
    radix_sort(&items[0], &items[length], length, [](Item item) { return item.key; }, max_threads);
    for (int64_t i = 0; i < length; ++i) emit(i, items[i].position);
    return;
  }
  const auto sort_in = [&](uint64_t* items) __attribute__((noinline)) {
    for (int64_t i = 0; i < length; ++i) items[i] = (key(i) - low) << shift | i;
    if (length <= kRankSortLength) {
      std::fill_n(items + length, kVectorBytes / 8, 0);
      rank_sort(items, items + length + kVectorBytes / 8, length);
      items += length + kVectorBytes / 8;
    } else {
      radix_sort(items, items + length, length, [=](uint64_t item) { return item >> shift; }, max_threads);
    }
    for (int64_t i = 0; i < length; ++i) emit(i, items[i] & ~(~uint64_t{0} << shift));
  };
  uint64_t short_row[2 * kRankSortLength + kVectorBytes / 8];
  length <= kRankSortLength ? sort_in(short_row) : sort_in(scratch<uint64_t>(2 * length).get());
}

// Sorts the values alone, in rising order. It declines if equal ones may differ, as zeros do.
template <class T>
bool sort_values(const T* values, T* out, int64_t length, int max_threads) {
  using Key = SortKey<T>;
  if constexpr (std::is_integral_v<T>) {
    const auto key = [](T value) { return sort_key(value); };
    const auto range = key_range(length, [&](int64_t i) { return key(values[i]); });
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
    bool special = false;
    for (int64_t i = 0; i < length; ++i) {
      const Key bits = read<Key>(values + i);
      special |= (bits == sign) | (values[i] != values[i]);
      keys[i] = bits ^ (-Key(bits >= sign) | sign);
    }
    if (special) return false;
    radix_sort(&keys[0], &keys[length], length, [](Key key) { return key; }, max_threads);
    for (int64_t i = 0; i < length; ++i) write(out + i, Key(keys[i] ^ (-Key(keys[i] < sign) | sign)));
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
    argsort(length, key, [=](int64_t rank, int64_t i) {
      if constexpr (Positions) out[rank] = i; else out[rank] = data[i];
    }, max_threads);
  }
}

}  // namespace nzpass
#endif
