// compress and expand: move the selected rows between a full tensor and a packed one.
//
// The full tensor is [outer][masked][inner] with any strides, given in bytes. The packed one is
// [outer][size][inner], contiguous. An element is `Bytes` bytes of any type. If Padded, `size` need
// not be the count: the first rows that fit are moved, and compress writes zeros after them.
#ifndef NZPASS_MOVE_H
#define NZPASS_MOVE_H

namespace nzpass {

enum class Direction { compress, expand };

template <Direction Way>
NZPASS_INLINE void copy(char* full, char* packed, int64_t bytes) {
  if constexpr (Way == Direction::compress) {
    std::memcpy(packed, full, bytes);
  } else {
    std::memcpy(full, packed, bytes);
  }
}

// Moves one row, from dimension D inwards, and returns the end of its packed copy.
template <Direction Way, int Bytes, int D = 0, int Rank>
NZPASS_INLINE char* move_row(char* full, char* packed, const Dims<Rank>& inner) {
  const int64_t size = inner.size[D], stride = inner.stride[D];
  if constexpr (D + 1 < Rank) {
    for (int64_t i = 0; i < size; ++i) {
      packed = move_row<Way, Bytes, D + 1>(full + i * stride, packed, inner);
    }
    return packed;
  } else {
    if (stride == Bytes) {
      copy<Way>(full, packed, size * Bytes);
    } else {
      for (int64_t i = 0; i < size; ++i) copy<Way>(full + i * stride, packed + i * Bytes, Bytes);
    }
    return packed + size * Bytes;
  }
}

// One thread's mover. It writes only the rows that it is asked for.
template <Direction Way, int Bytes, int MaskedRank, int InnerRank>
class Mover {
  static constexpr int kLanes =
      Way == Direction::compress ? Packer<Bytes>::kLanes : Spreader<Bytes>::kLanes;
  const Selection& selection_;
  const Dims<MaskedRank> masked_;
  const Dims<InnerRank> inner_;
  const int64_t row_size_;
  Positions positions_;
  int64_t located_ = -1;  // the tile in positions_; a short mask repeats it for every outer index

  // A vector move touches the whole tile and overruns its packed rows, so it needs a whole
  // contiguous tile, and later rows of this thread's own to absorb the overrun.
  bool can_pack(const Tile& tile, int64_t from, int64_t end) const {
    return kLanes > 0 && MaskedRank == 1 && masked_.stride[0] == Bytes && row_size_ == 1 &&
           from == 0 && tile.rank + tile.count + kLanes <= end &&
           tile.first + kTile <= selection_.length && !tile.sparser_than(kGatherPerBlock);
  }

 public:
  Mover(const Selection& selection, const Dims<MaskedRank>& masked, const Dims<InnerRank>& inner)
      : selection_(selection), masked_(masked), inner_(inner), row_size_(inner.numel()) {}

  // Moves the rows whose ranks are in [begin, end), for one outer index.
  void move(char* full, char* packed, int64_t begin, int64_t end) {
    Cursor<MaskedRank> cursor(masked_);
    for_each_tile(selection_, begin, end, [&](const Tile& tile, int64_t from, int64_t to) {
      char* next = packed + (tile.rank + from) * row_size_ * Bytes;
      if (can_pack(tile, from, end)) {
        if constexpr (Way == Direction::compress) {
          return pack_tile<Bytes>(tile, full + tile.first * Bytes, next);
        } else {
          return spread_tile<Bytes>(tile, full + tile.first * Bytes, next);
        }
      }
      if (located_ != tile.first) tile.locate(positions_);
      located_ = tile.first;
      // Local copies stay in registers; the byte stores could alias anything else.
      Cursor<MaskedRank> own = cursor;
      const Dims<InnerRank> inner = inner_;
      const uint32_t* at = positions_.at;
      const int64_t first = tile.first;
      char* const base = full;
      if (row_size_ == 1) {
        _Pragma("GCC unroll 4")
        for (int64_t i = from; i < to; ++i, next += Bytes) {
          copy<Way>(base + own.offset(first + at[i]), next, Bytes);
        }
      } else {
        for (int64_t i = from; i < to; ++i) {
          next = move_row<Way, Bytes>(base + own.offset(first + at[i]), next, inner);
        }
      }
      cursor = own;
    });
  }
};

template <Direction Way, bool Padded, int Bytes, int OuterRank, int MaskedRank, int InnerRank>
void move(const int64_t* data, const void* full, const void* packed, int64_t size,
          const Dims<OuterRank>& outer, const Dims<MaskedRank>& masked,
          const Dims<InnerRank>& inner, int max_threads) {
  const Selection selection(data, masked.numel());
  const int64_t count = selection.used(size, Padded);
  const int64_t rows = outer.numel() * count, row_bytes = inner.numel() * Bytes;
  if (row_bytes == 0) return;
  if (Way == Direction::compress) {
    prepare_pages(packed, outer.numel() * size * row_bytes);
    for (int64_t index = 0; count < size && index < outer.numel(); ++index) {
      std::memset((char*)packed + (index * size + count) * row_bytes, 0, (size - count) * row_bytes);
    }
  }
  // A sparse gather reads a cache line for each row, but never more than the whole source.
  const int64_t traffic = rows * row_bytes + std::min(rows * std::max<int64_t>(row_bytes, 64),
                                                      outer.numel() * selection.length * row_bytes);
  parallel(rows, traffic, max_threads, [&](int64_t begin, int64_t end) {
    Mover<Way, Bytes, MaskedRank, InnerRank> mover(selection, masked, inner);
    Cursor<OuterRank> cursor(outer);
    for (int64_t index = begin / count; index * count < end; ++index) {
      const int64_t before = index * count;
      mover.move((char*)full + cursor.offset(index), (char*)packed + index * size * row_bytes,
                 std::max<int64_t>(begin - before, 0), std::min(end - before, count));
    }
  });
}

// Zeros a dense tensor that expand is about to write to.
inline void clear(void* data, int64_t bytes, int max_threads) {
  prepare_pages(data, bytes);
  parallel(bytes, bytes, max_threads, [=](int64_t begin, int64_t end) {
    std::memset(static_cast<char*>(data) + begin, 0, end - begin);
  });
}

}  // namespace nzpass
#endif
