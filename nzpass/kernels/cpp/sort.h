// sort: a counting sort for a narrow range of integers, and otherwise a stable radix sort.
#ifndef NZPASS_SORT_H
#define NZPASS_SORT_H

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

template <class Item, class KeyOf>
auto key_range(const Item* items, int64_t length, const KeyOf& key) {
  auto low = key(items[0]), high = low;
  for (int64_t i = 1; i < length; ++i) {
    low = std::min(low, key(items[i])), high = std::max(high, key(items[i]));
  }
  return std::pair(low, high);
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
  const auto range = key_range(items, length, key);
  const auto low = range.first;
  if (range.second == low) return;
  const int bits = 64 - __builtin_clzll(range.second - low);
  const int most = std::min(kDigitBits, 62 - __builtin_clzll(length));
  const bool whole = bits <= 3 * most;
  const int passes = whole ? ceil_div(bits, most) : 2, width = whole ? ceil_div(bits, passes) : most;
  const int skipped = whole ? 0 : bits - 2 * most;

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

// Writes the sorted values, or their positions.
template <bool Positions, class Stored, class Out>
void sort(const Stored* data, Out* out, int64_t length, int max_threads) {
  if (length == 0) return;
  using T = std::conditional_t<std::is_same_v<Stored, bool>, uint8_t, Stored>;
  using Key = SortKey<T>;
  const T* values = reinterpret_cast<const T*>(data);
  prepare_pages(out, length * sizeof(Out));
  if constexpr (Positions) {
    struct __attribute__((packed)) Item {
      Key key;
      int64_t position;
    };
    const auto items = scratch<Item>(2 * length);
    for (int64_t i = 0; i < length; ++i) items[i] = {sort_key(values[i]), i};
    radix_sort(&items[0], &items[length], length, [](Item item) -> Key { return item.key; }, max_threads);
    for (int64_t i = 0; i < length; ++i) out[i] = items[i].position;
  } else {
    T* sorted = reinterpret_cast<T*>(out);
    const auto key = [](T value) { return sort_key(value); };
    if constexpr (std::is_integral_v<T>) {
      const auto [low, high] = key_range(values, length, key);
      if (high - low < uint64_t(std::min(kCountingSpan, 4 * length)) && length <= UINT32_MAX) {
        return counting_sort(values, sorted, length, T(low ^ key(0)), high - low + 1);
      }
    }
    std::copy_n(values, length, sorted);
    radix_sort(sorted, scratch<T>(length).get(), length, key, max_threads);
  }
}

}  // namespace nzpass
#endif
