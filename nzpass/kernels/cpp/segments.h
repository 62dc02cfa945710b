// segment_cumsum: the running sums within each run of equal groups, in double precision as ATen's.
#ifndef NZPASS_SEGMENTS_H
#define NZPASS_SEGMENTS_H

#include <vector>

namespace nzpass {

// The threads have equal shares of the rows, however long one group is. A thread whose share starts
// inside a group first reads that group's earlier rows, which is quicker than to write them.
template <class T, class Group>
void segment_cumsum(const T* values, const Group* groups, T* out, int64_t length, int64_t width,
                    int max_threads) {
  parallel(length, 2 * length * width * sizeof(T), max_threads, [=](int64_t begin, int64_t end) {
    int64_t first = begin;
    while (first > 0 && groups[first - 1] == groups[begin]) --first;
    const auto run = [&](double* sums, const auto size) {
      for (int64_t row = first; row < end; ++row) {
        const bool starts = row == first || groups[row] != groups[row - 1];
        for (int64_t at = 0; at < size; ++at) {
          sums[at] = (starts ? 0 : sums[at]) + values[row * size + at];
          if (row >= begin) out[row * size + at] = sums[at];
        }
      }
    };
    double sum = 0;
    width == 1 ? run(&sum, std::integral_constant<int64_t, 1>{}) : run(std::vector<double>(width).data(), width);
  });
}

}  // namespace nzpass

#endif
