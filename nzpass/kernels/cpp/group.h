// group: the number of each row of integers among the distinct rows, in their order.
#ifndef NZPASS_GROUP_H
#define NZPASS_GROUP_H

namespace nzpass {

// Writes the rank of key(i) among the distinct keys, none above `most`, and returns their number.
// key(i) may read out[i].
template <class KeyAt>
int64_t rank_keys(const KeyAt& key, uint64_t most, uint64_t* out, int64_t length, int max_threads) {
  int64_t distinct = 0;
  if (most < uint64_t(std::min(kTableBits, kBitsPerKey * length))) {
    struct Word {
      uint64_t bits, before;
    };
    std::vector<Word> table(most / kWord + 1);
    Word* const words = table.data();
    in_batches(0, length, key, [=](int64_t, uint64_t own) { words[own / kWord].bits |= uint64_t{1} << own % kWord; });
    for (Word& word : table) word.before = std::exchange(distinct, distinct + popcount(word.bits));
    parallel(length, 16 * length, max_threads, [=](int64_t i, int64_t end) {
      for (; i < end; ++i) {
        const uint64_t own = key(i);
        out[i] = words[own / kWord].before + popcount(words[own / kWord].bits & ~(~uint64_t{0} << own % kWord));
      }
    });
    return distinct;
  }
  const auto order = scratch<uint64_t>(length);
  const uint64_t* const marked = order.get();
  argsort<true>(length, key, order.get(), max_threads);
  const Chunks chunks(length, 16 * length, max_threads);
  std::vector<int64_t> before(chunks.count + 1);
  chunks.for_each([&](int64_t chunk, int64_t begin, int64_t end) {
    before[chunk + 1] = std::count_if(marked + begin, marked + end, [](uint64_t word) { return word >= kFirstOfKey; });
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  chunks.for_each([&](int64_t chunk, int64_t begin, int64_t end) {
    int64_t rank = before[chunk] - 1;
    in_batches(begin, end, [=](int64_t i) { return marked[i]; }, [&rank, out](int64_t, uint64_t word) {
      out[word & ~kFirstOfKey] = rank += word >= kFirstOfKey;
    });
  });
  return before.back();
}

// Writes one number for each row, and then how many distinct rows there are. The columns are packed
// into one key for as long as they fit. Where they do not, the key so far is replaced by its rank.
template <class T>
void group(const T* rows, int64_t* result, int64_t length, int64_t width, int max_threads) {
  prepare_pages(result, length * sizeof(int64_t));
  uint64_t* const keys = reinterpret_cast<uint64_t*>(result);
  const auto stored = [=](int64_t i) { return keys[i]; };
  uint64_t most = 0;
  result[length] = 0;
  for (int64_t column = 0; column < width && length > 0; ++column) {
    const auto range = key_range(length, [=](int64_t i) { return uint64_t(sort_key(rows[i * width + column])); }, max_threads);
    const auto own = [=](int64_t i) -> uint64_t { return sort_key(rows[i * width + column]) - range.low; };
    const auto fits = [&](uint64_t more) { return (__uint128_t(most) + 1) * (__uint128_t(more) + 1) <= UINT64_MAX && most < UINT64_MAX; };
    const auto append = [&](const auto& digit, uint64_t more) {
      for (int64_t i = 0; i < length; ++i) keys[i] = (most ? keys[i] * (more + 1) : 0) + digit(i);
      most = most * (more + 1) + more;
    };
    const uint64_t span = range.high - range.low;
    if (width == 1) {
      result[length] = rank_keys(own, span, keys, length, max_threads);
      return;
    }
    if (most && !fits(span)) {
      most = rank_keys(stored, most, keys, length, max_threads) - 1;
      if (int64_t(most) == length - 1) break;  // no later column can matter
    }
    if (!most || fits(span)) {
      append(own, span);
    } else {
      const auto ranks = scratch<uint64_t>(length);
      const uint64_t more = rank_keys(own, span, ranks.get(), length, max_threads) - 1;
      append([&](int64_t i) { return ranks[i]; }, more);
    }
  }
  if (length > 0) result[length] = rank_keys(stored, most, keys, length, max_threads);
}

}  // namespace nzpass

#endif
