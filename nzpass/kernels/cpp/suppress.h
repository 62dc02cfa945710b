// suppress: greedy non-maximum suppression, with torchvision's arithmetic and so its decisions.
#ifndef NZPASS_SUPPRESS_H
#define NZPASS_SUPPRESS_H

#include <cmath>
#include <vector>

namespace nzpass {

// Says of each box whether it overlaps no earlier one that is kept by more than `threshold`.
template <class T>
void suppress(const T* boxes, bool* keep, int64_t length, double threshold) {
  using V = Vector<T>;
  struct Kept {
    V left, top, right, bottom, area;
  };
  T limit = threshold;  // the largest T that is not above it
  if (limit > threshold) limit = std::nextafter(limit, T(-INFINITY));
  const auto larger = [](V a, V b) { return a < b ? b : a; };
  const auto smaller = [](V a, V b) { return b < a ? b : a; };

  std::vector<Kept> kept(length / kWidth<V> + 1);
  int64_t count = 0;
  for (int64_t i = 0; i < length; ++i) {
    const T *box = boxes + 4 * i, area = (box[2] - box[0]) * (box[3] - box[1]);
    const V zero = {}, left = box[0] - zero, top = box[1] - zero, right = box[2] - zero, bottom = box[3] - zero;
    uint64_t hits = 0;
    for (int64_t first = 0; first < count && !hits; first += kWidth<V>) {
      const Kept& other = kept[first / kWidth<V>];
      const V width = larger(zero, smaller(other.right, right) - larger(other.left, left));
      const V height = larger(zero, smaller(other.bottom, bottom) - larger(other.top, top));
      const V shared = width * height;
      if (limit >= 0 && !ne(shared, zero)) continue;  // most boxes are apart, and need no division
      hits = gt(shared / (other.area + area - shared), limit - zero);
      if (count - first < kWidth<V>) hits &= ~(~uint64_t{0} << (count - first));
    }
    keep[i] = !hits;
    if (hits) continue;
    Kept& next = kept[count / kWidth<V>];
    const int lane = count++ % kWidth<V>;
    next.left[lane] = box[0], next.top[lane] = box[1], next.right[lane] = box[2], next.bottom[lane] = box[3];
    next.area[lane] = area;
  }
}

}  // namespace nzpass

#endif
