// compress and expand: move the selected rows between a full tensor and a packed one.
//
// The full tensor is [outer][masked][inner] with any strides, given in bytes. The packed one is
// [outer][size][inner], contiguous. An element is `Bytes` bytes of any type. If Padded, `size` need
// not be the count: the first rows that fit are moved, and compress writes zeros after them.
#ifndef NZPASS_MOVE_H
#define NZPASS_MOVE_H

#include <optional>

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

// The positions of the last tile that needed them. A short mask repeats it for every outer index,
// and several movers may share it.
struct Located {
  Positions positions;
  int64_t first = -1;

  NZPASS_INLINE const uint32_t* of(const Tile& tile) {
    if (first != tile.first) tile.locate(positions);
    first = tile.first;
    return positions.at;
  }
};

// One thread's mover. It writes only the rows that it is asked for.
template <Direction Way, int Bytes, int MaskedRank, int InnerRank>
class Mover {
  const Dims<MaskedRank> masked_;
  const Dims<InnerRank> inner_;
  const int64_t row_size_;
  Cursor<MaskedRank> cursor_;

  static constexpr bool kReadsStrided =
      Way == Direction::compress && MaskedRank > 1 && Packer<Bytes>::kLanes > 0;
  using Reader = Strided<Unsigned<Bytes>, MaskedRank>;
  std::optional<std::conditional_t<kReadsStrided, Reader, char>> reader_;

  // Packs a whole tile if the tensor is transposed, and says whether it is.
  bool pack_transposed(const Tile& tile, const char* full, char* packed) {
    if (!reader_) {
      Dims<MaskedRank> elements = masked_;
      for (int64_t& stride : elements.stride) {
        if (stride % Bytes || reinterpret_cast<uintptr_t>(full) % Bytes) return false;
        stride /= Bytes;
      }
      reader_.emplace(reinterpret_cast<const Unsigned<Bytes>*>(full), elements);
    }
    for (int64_t at = 0; at < kTile && reader_->transposed(); at += kBlock) {
      const Tile block{0, tile.words + at / kWord, kBlockWords, 0, 0};
      pack_tile<Bytes>(block, (const char*)reader_->fetch(tile.first + at, kBlock), packed);
      for (int w = 0; w < kBlockWords; ++w) packed += popcount(block.words[w]) * Bytes;
    }
    return reader_->transposed();
  }

 public:
  static constexpr int kLanes =
      Way == Direction::compress ? Packer<Bytes>::kLanes : Spreader<Bytes>::kLanes;

  Mover(const Dims<MaskedRank>& masked, const Dims<InnerRank>& inner)
      : masked_(masked), inner_(inner), row_size_(inner.numel()), cursor_(masked) {}

  bool flat() const { return MaskedRank == 1 && masked_.stride[0] == Bytes && row_size_ == 1; }

  // Moves a tile's rows whose ranks in it are in [from, to). Tiles come in rising order.
  // `roomy` says that this thread has kLanes more packed rows after them, for a vector to overrun.
  NZPASS_INLINE void move_tile(const Tile& tile, int64_t from, int64_t to, char* full, char* packed,
                               bool roomy, Located& located) {
    // A vector move touches all of the tile, which has to be whole and contiguous.
    if (kLanes > 0 && flat() && roomy && to - from == tile.count &&
        tile.first + kTile <= masked_.size[0] &&
        !tile.sparser_than(kGatherPerBlock)) {
      if constexpr (Way == Direction::compress) {
        return pack_tile<Bytes>(tile, full + tile.first * Bytes, packed);
      } else {
        return spread_tile<Bytes>(tile, full + tile.first * Bytes, packed);
      }
    }
    if constexpr (kReadsStrided) {
      if (row_size_ == 1 && roomy && to - from == tile.count &&
          tile.first + kTile <= masked_.numel() && !tile.sparser_than(kTransposePerBlock) &&
          pack_transposed(tile, full, packed)) {
        return;
      }
    }
    // Local copies stay in registers; the byte stores could alias anything else.
    Cursor<MaskedRank> cursor = cursor_;
    const Dims<InnerRank> inner = inner_;
    const uint32_t* at = located.of(tile);
    const int64_t first = tile.first;
    if (row_size_ == 1) {
      _Pragma("GCC unroll 4")
      for (int64_t i = from; i < to; ++i, packed += Bytes) {
        copy<Way>(full + cursor.offset(first + at[i]), packed, Bytes);
      }
    } else {
      for (int64_t i = from; i < to; ++i) {
        packed = move_row<Way, Bytes>(full + cursor.offset(first + at[i]), packed, inner);
      }
    }
    cursor_ = cursor;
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
    Located located;
    Cursor<OuterRank> cursor(outer);
    for (int64_t index = begin / count; index * count < end; ++index) {
      Mover<Way, Bytes, MaskedRank, InnerRank> mover(masked, inner);
      char *own_full = (char*)full + cursor.offset(index), *own = (char*)packed + index * size * row_bytes;
      const int64_t first = std::max<int64_t>(begin - index * count, 0);
      const int64_t last = std::min(end - index * count, count);
      for_each_tile(selection, first, last, [&](const Tile& tile, int64_t from, int64_t to) {
        const bool roomy = tile.rank + to + mover.kLanes <= last;
        mover.move_tile(tile, from, to, own_full, own + (tile.rank + from) * row_bytes, roomy, located);
      });
    }
  });
}

}  // namespace nzpass
#endif
