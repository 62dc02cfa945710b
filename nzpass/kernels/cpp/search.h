// search: binary searches with no branch on the data.
#ifndef NZPASS_SEARCH_H
#define NZPASS_SEARCH_H

namespace nzpass {

// Where each value belongs among `bounds`. It looks at the bounds that ATen looks at, so that the
// result is eager's also for NaNs, and for bounds that are not sorted.
template <bool Right, class T>
void search(const T* bounds, const T* values, int64_t* out, int64_t size, int64_t length, int max_threads) {
  const int64_t groups = (length + kSearches - 1) / kSearches;
  parallel(groups, length * 64, max_threads, [&](int64_t group, int64_t end) {
    for (; group < end; ++group) {
      const int64_t first = group * kSearches, count = std::min<int64_t>(kSearches, length - first);
      T own[kSearches];
      int64_t start[kSearches], left[kSearches];
      for (int n = 0; n < kSearches; ++n) own[n] = values[first + (n < count ? n : 0)], start[n] = 0, left[n] = size;
      // All but the last round have something left in every search.
      const auto round = [&](auto last) NZPASS_LAMBDA {
        NZPASS_UNROLL
        for (int n = 0; n < kSearches; ++n) {
          const int64_t half = left[n] >> 1, middle = start[n] + half;
          const T bound = bounds[last ? std::min(middle, size - 1) : middle];
          const int64_t above = !(Right ? bound > own[n] : bound >= own[n]) & (!last || left[n] > 0);
          start[n] += -above & (half + 1);
          left[n] = (left[n] - above) >> 1;
        }
      };
      for (int64_t most = size; most > 1; most >>= 1) round(std::false_type{});
      if (size > 0) round(std::true_type{});
      std::copy_n(start, count, out + first);
    }
  });
}

}  // namespace nzpass

#endif
