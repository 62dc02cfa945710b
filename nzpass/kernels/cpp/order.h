// order: some ranks of each row's stable order. A few ranks need no sort of the whole row.
#ifndef NZPASS_ORDER_H
#define NZPASS_ORDER_H

#include <cmath>
#include <limits>

namespace nzpass {

// Writes the positions of `count` ranks from `first`, or says that it has not found them. A sample
// gives two values that most likely enclose them, and only what lies between those is sorted,
// or sampled again.
template <bool Descending, class T>
bool select_ranks(const T* values, int64_t length, int64_t first, int64_t count, int64_t* out, int max_threads) {
  if constexpr (std::is_arithmetic_v<T> && !std::is_same_v<T, bool>) {
    const int64_t samples = std::min(kRankSamples, length / 16), step = length / samples;
    std::vector<T> sample(samples);
    for (int64_t i = 0; i < samples; ++i) sample[i] = values[i * step + (i * 40503 >> 4) % step];
    if (std::any_of(sample.begin(), sample.end(), [](T value) { return value != value; })) return false;
    // The values at these ranks of the rising order bound the candidates.
    const int64_t rising = Descending ? length - first - count : first;
    const auto bound = [&](int64_t rank, int side, T open) {
      const double share = double(rank) / length;
      const double margin = 2 + 3.5 * std::sqrt(samples * share * (1 - share));
      const int64_t place = std::floor(samples * share + side * margin);
      if (place < 0 || place >= samples) return open;
      std::nth_element(sample.begin(), sample.begin() + place, sample.end());
      return sample[place];
    };
    using Limits = std::numeric_limits<T>;
    const T low = bound(rising, -1, Limits::has_infinity ? -Limits::infinity() : Limits::lowest());
    const T high = bound(rising + count, 1, Limits::has_infinity ? Limits::infinity() : Limits::max());

    using V = Vector<T>;
    const Chunks chunks(length, length * sizeof(T), max_threads);
    std::vector<std::vector<int64_t>> parts(chunks.count);
    std::atomic<int64_t> before = 0;
    chunks.for_each([&, low, high, values](int64_t chunk, int64_t i, int64_t end) {
      std::vector<int64_t> kept;
      kept.reserve((end - i) / 8);
      int64_t passed = 0;
      for (; i + kWord <= end; i += kWord) {
        uint64_t below = 0, above = 0;
        NZPASS_UNROLL
        for (int lane = 0; lane < kWord; lane += kWidth<V>) {
          const V own = read<V>(values + i + lane);
          below |= lt(own, V{} + low) << lane, above |= gt(own, V{} + high) << lane;
        }
        passed += popcount(Descending ? above : below);
        for (uint64_t rest = ~(below | above); rest; rest &= rest - 1) kept.push_back(i + __builtin_ctzll(rest));
      }
      for (; i < end; ++i) {
        passed += Descending ? values[i] > high : values[i] < low;
        if (!(values[i] < low || values[i] > high)) kept.push_back(i);
      }
      before += passed, parts[chunk] = std::move(kept);
    });
    std::vector<int64_t>& between = parts[0];
    for (int64_t n = 1; n < chunks.count; ++n) between.insert(between.end(), parts[n].begin(), parts[n].end());
    const int64_t found = between.size();
    if (first < before || first + count > before + found) return false;
    std::vector<T> candidates(found);
    bool unordered = false;
    for (int64_t n = 0; n < found; ++n) candidates[n] = values[between[n]], unordered |= candidates[n] != candidates[n];
    if (unordered) return false;
    first -= before;
    const bool again = found >= 2 * kRankSamples && found <= length / 2 && count <= found / 4;
    if (!(again && select_ranks<Descending>(candidates.data(), found, first, count, out, 1))) {
      const auto key = [own = candidates.data()](int64_t n) { return Descending ? ~sort_key(own[n]) : sort_key(own[n]); };
      Words order(found);
      argsort(found, key, order.data, max_threads);
      std::copy_n(order.data + first, count, out);
    }
    for (int64_t n = 0; n < count; ++n) out[n] = between[out[n]];
    return true;
  }
  return false;
}

// Writes the positions of the first `count` ranks, which are at most kLeadingRanks. It keeps the
// best so far in order, and skips each vector that has nothing better than the last of them.
template <bool Descending, class T>
void leading_ranks(const T* values, int64_t length, int64_t count, int64_t* out) {
  SortKey<T> keys[kLeadingRanks];
  int64_t kept = 0;
  const auto offer = [&](int64_t at) {
    const SortKey<T> key = Descending ? ~sort_key(values[at]) : sort_key(values[at]);
    if (kept == count && key >= keys[count - 1]) return;
    int64_t rank = kept == count ? count - 1 : kept++;
    for (; rank > 0 && keys[rank - 1] > key; --rank) keys[rank] = keys[rank - 1], out[rank] = out[rank - 1];
    keys[rank] = key, out[rank] = at;
  };
  int64_t i = 0;
  for (; i < count; ++i) offer(i);
  if constexpr (std::is_arithmetic_v<T> && !std::is_same_v<T, bool>) {
    using V = Vector<T>;
    for (; i + kWidth<V> <= length; i += kWidth<V>) {
      const V own = read<V>(values + i), last = V{} + values[out[count - 1]];
      const uint64_t worse = Descending ? le(own, last) : ge(own, last);  // a NaN is never skipped
      for (uint64_t rest = ~worse & (~uint64_t{0} >> (64 - kWidth<V>)); rest; rest &= rest - 1) {
        offer(i + __builtin_ctzll(rest));
      }
    }
  }
  for (; i < length; ++i) offer(i);
}

// For each row and each of `firsts`, `count` values from that rank, or their positions. A rank
// outside the row is the nearest one inside it. Nothing is written for an empty row.
template <bool Positions, bool Descending, class T, class Out>
void order(const T* values, const int64_t* firsts, Out* out, int64_t rows, int64_t length,
           int64_t windows, int64_t count, int max_threads) {
  if (length == 0 || count == 0) return;
  // Threads share the rows if there are enough of them, and otherwise each row's sort.
  const bool many = rows >= omp_get_max_threads();
  const int inner_threads = many ? 1 : max_threads;
  parallel(rows, rows * length * 32, many ? max_threads : 1, [&](int64_t row, int64_t end) {
    std::vector<int64_t> all, few;
    for (; row < end; ++row) {
      const T* own = values + row * length;
      Out* next = out + row * windows * count;
      if (windows == 1 && firsts[0] == 0 && count == length) {
        sort<Positions, Descending, true>(own, next, length, inner_threads);
        continue;
      }
      bool sorted = false;
      for (int64_t window = 0; window < windows; ++window) {
        const int64_t wanted = std::clamp<int64_t>(firsts[window], -count, length);
        const int64_t first = std::clamp<int64_t>(wanted, 0, length - 1);
        const int64_t found = std::clamp<int64_t>(wanted + count - first, 1, length - first);
        few.resize(found);
        const bool sampled = length >= kSampledLength && windows < kSortedWindows && found <= length / 2;
        const bool leading = first == 0 && found <= std::min(kLeadingRanks, length / 4);
        if (!sorted && leading) {
          leading_ranks<Descending>(own, length, found, few.data());
        } else if (!sorted && !(sampled && select_ranks<Descending>(own, length, first, found, few.data(), inner_threads))) {
          all.resize(length);
          sort<true, Descending>(own, all.data(), length, inner_threads);
          sorted = true;
        }
        const int64_t* places = sorted ? all.data() + first : few.data();
        for (int64_t n = 0; n < count; ++n) {
          const int64_t place = places[std::clamp<int64_t>(wanted + n - first, 0, found - 1)];
          if constexpr (Positions) *next++ = place; else *next++ = own[place];
        }
      }
    }
  });
}

}  // namespace nzpass

#endif
