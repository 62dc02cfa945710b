// Reads a tensor with any strides in row-major order, a block at a time.
#ifndef NZPASS_STRIDED_H
#define NZPASS_STRIDED_H

#include <memory>

namespace nzpass {

// Transposes a square of 16-byte rows, by interleaving its halves once for each bit of its side.
template <class T>
NZPASS_INLINE void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int side = 16 / sizeof(T);
  using Row = Vector<Unsigned<sizeof(T)>, side>;
  const auto interleave = []<int... I>(Row a, Row b, auto half, std::integer_sequence<int, I...>) NZPASS_LAMBDA {
    return (Row)__builtin_shufflevector(a, b, (half * side / 2 + I / 2 + I % 2 * side)...);
  };
  Row rows[side], next[side];
  NZPASS_UNROLL
  for (int i = 0; i < side; ++i) rows[i] = read<Row>(from + i * from_stride);
  NZPASS_UNROLL
  for (int round = 1; round < side; round *= 2) {
    NZPASS_UNROLL
    for (int i = 0; i < side / 2; ++i) {
      constexpr auto lanes = std::make_integer_sequence<int, side>{};
      next[2 * i] = interleave(rows[i], rows[i + side / 2], std::integral_constant<int, 0>{}, lanes);
      next[2 * i + 1] = interleave(rows[i], rows[i + side / 2], std::integral_constant<int, 1>{}, lanes);
    }
    NZPASS_UNROLL
    for (int i = 0; i < side; ++i) rows[i] = next[i];
  }
  NZPASS_UNROLL
  for (int i = 0; i < side; ++i) write(to + i * to_stride, rows[i]);
}

// So that a transposed or channels-last tensor is read a cache line at a time:
// a contiguous copy of some neighbouring rows, where it is they that are next to each other in
// memory. Strides are in elements.
template <class T, int Rank>
class Panel {
  static constexpr int64_t kSide = 16 / sizeof(T);
  int64_t width_, step_, rows_, pitch_, most_;
  int64_t first_ = 0, end_ = 0;  // the positions that it holds
  std::unique_ptr<char[]> copy_;

  void fill(const T* row, int64_t count) {
    if (!copy_) copy_.reset(new char[most_ * pitch_ * sizeof(T)]);
    T* const to = reinterpret_cast<T*>(copy_.get());
    const int64_t width = width_, step = step_, pitch = pitch_;
    const int64_t tall = count / kSide * kSide, wide = width / kSide * kSide;
    for (int64_t c = 0; c < wide; c += kSide) {
      for (int64_t r = 0; r < tall; r += kSide) transpose_square(row + c * step + r, step, to + r * pitch + c, pitch);
    }
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t c = r < tall ? wide : 0; c < width; ++c) std::memcpy(to + r * pitch + c, row + c * step + r, sizeof(T));
    }
  }

 public:
  explicit Panel(const Dims<Rank>& dims)
      : width_(dims.size[Rank - 1]), step_(dims.stride[Rank - 1]), rows_(dims.size[std::max(Rank - 2, 0)]),
        pitch_(width_ + 64 / sizeof(T)),  // so that the rows do not compete for one set of the cache
        most_(std::min<int64_t>({rows_, kPanelRowBytes / int64_t{sizeof(T)}, kPanelBytes / (pitch_ * int64_t{sizeof(T)})})) {
    if (Rank < 2 || dims.stride[std::max(Rank - 2, 0)] != 1 || step_ * sizeof(T) < 32 || width_ < 16) most_ = 0;
  }
  Panel(const Panel& other)
      : width_(other.width_), step_(other.step_), rows_(other.rows_), pitch_(other.pitch_), most_(other.most_) {}

  bool suits() const { return most_ >= kSide; }

  // The copy of `element`, which is at `position`. The rest of its row follows it.
  const T* find(const T* element, int64_t position) {
    const int64_t row = position / width_, column = position % width_;
    if (position < first_ || position >= end_) {
      const int64_t count = std::min(most_, rows_ - row % rows_);
      first_ = row * width_, end_ = first_ + count * width_;
      fill(element - column * step_, count);
    }
    return reinterpret_cast<const T*>(copy_.get()) + (row - first_ / width_) * pitch_ + column;
  }
};

// An operand with any strides. Blocks that are not whole words in memory go through a buffer.
template <class T, int Rank>
class Strided {
  const T* data_;
  int64_t step_;
  Cursor<Rank> cursor_;
  Panel<T, Rank> panel_;
  alignas(64) char buffer_[kBlock * sizeof(T)];

 public:
  static constexpr int64_t kBytes = sizeof(T);

  Strided(const T* data, const Dims<Rank>& dims)
      : data_(data), step_(dims.stride[Rank - 1]), cursor_(dims), panel_(dims) {}
  Strided(const Strided& other)
      : data_(other.data_), step_(other.step_), cursor_(other.cursor_), panel_(other.panel_) {}

  bool transposed() const { return panel_.suits(); }
  const T* whole() const { return data_; }  // if it is contiguous

  NZPASS_INLINE const T* fetch(int64_t first, int64_t length) {
    const T* from = data_ + cursor_.offset(first);
    if (step_ == 1 && length % kWord == 0 && first + length <= cursor_.row_end()) return from;
    gather(first, length);
    return reinterpret_cast<const T*>(buffer_);
  }

 private:
  void gather(int64_t first, int64_t length) {
    for (int64_t done = 0; done < length;) {
      const T* from = data_ + cursor_.offset(first + done);
      const int64_t run = std::min(length - done, cursor_.row_end() - first - done);
      int64_t step = step_;
      if constexpr (Rank > 1) {
        if (panel_.suits()) from = panel_.find(from, first + done), step = 1;
      }
      char* to = buffer_ + done * sizeof(T);
      if (step == 1 && run >= 16) {
        std::memcpy(to, from, run * sizeof(T));
      } else {
        _Pragma("GCC unroll 4")
        for (int64_t i = 0; i < run; ++i) std::memcpy(to + i * sizeof(T), from + i * step, sizeof(T));
      }
      done += run;
    }
    // The padding repeats the first element, so it is as valid an index or divisor.
    for (; length % kWord; ++length) std::memcpy(buffer_ + length * sizeof(T), buffer_, sizeof(T));
  }
};

}  // namespace nzpass
#endif
