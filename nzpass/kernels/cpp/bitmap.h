// reduce and map: evaluate a formula at the selected rows alone.
//
// A tile at a time, each operand's selected rows are packed into a buffer that stays in the cache,
// and the formula runs over that. In a tile that is dense enough it runs on the rows where they
// are, and its result is masked. Empty tiles and words cost nothing, and no count is needed.
#ifndef NZPASS_BITMAP_H
#define NZPASS_BITMAP_H

#include <memory>
#include <vector>

namespace nzpass {

// The rows of a tensor, as one thread packs or spreads them. Bytes and the strides are a Mover's.
template <Direction Way, class T, int Bytes, int MaskedRank, int InnerRank>
class Rows {
  char* full_;
  Mover<Way, Bytes, MaskedRank, InnerRank> mover_;
  struct alignas(64) Line { char bytes[64]; };
  std::unique_ptr<Line[]> buffer_;

 public:
  static constexpr int64_t kBytes = sizeof(T);

  Rows(const T* full, const Dims<MaskedRank>& masked, const Dims<InnerRank>& inner)
      : full_((char*)full), mover_(masked, inner) {}
  Rows(const Rows& other) : full_(other.full_), mover_(other.mover_) {}

  // The vectors at the end of a step reach past its values.
  void reserve(int64_t elements) { buffer_.reset(new Line[ceil_div((elements + 2 * kWord) * sizeof(T), 64)]()); }
  T* buffer() { return reinterpret_cast<T*>(buffer_.get()); }

  // Whether each row is one element, next to the one before.
  bool flat() const { return Bytes == sizeof(T) && mover_.flat(); }
  NZPASS_INLINE T* fetch(int64_t first, int64_t) const { return reinterpret_cast<T*>(full_) + first; }

  NZPASS_INLINE const T* move(const Tile& tile, int64_t from, int64_t to, Located& located) {
    mover_.move_tile(tile, from, to, full_, (char*)buffer(), true, located);
    return buffer();
  }
};

template <Direction Way, int Bytes, class T, int MaskedRank, int InnerRank>
auto rows(const T* full, const Dims<MaskedRank>& masked, const Dims<InnerRank>& inner) {
  return Rows<Way, T, Bytes, MaskedRank, InnerRank>(full, masked, inner);
}

// The walk over the selected rows, in chunks of equally many.
class Walk {
  const Selection selection_;
  const int64_t row_size_, step_, unpacked_from_;

 public:
  const Chunks chunks;

  // From `unpacked_from` set bits in 1024, packing flat rows costs more than the formula saves.
  Walk(const int64_t* data, int64_t length, int64_t row_size, int64_t bytes, int64_t unpacked_from,
       bool flat, int max_threads)
      : selection_(data, length),
        row_size_(row_size),
        step_(std::max<int64_t>(kTile / std::max<int64_t>(row_size, 1), 1)),
        unpacked_from_(flat ? unpacked_from : kBlock + 1),
        chunks(selection_.used(length, true), selection_.used(length, true) * row_size * bytes, max_threads) {}

  int64_t capacity() const { return step_ * row_size_; }

  // Calls visit(tile, from, to, located, size, the packed operands...) for each step's `size` values,
  // or else visit_whole(tile, the operands' own elements...).
  template <class Visit, class VisitWhole, class... Operands>
  NZPASS_INLINE void run(int64_t begin, int64_t end, const Visit& visit, const VisitWhole& visit_whole,
                         Operands... own) const {
    (own.reserve(capacity()), ...);
    Located located;
    for_each_tile(selection_, begin, end, [&](const Tile& tile, int64_t from, int64_t to) {
      const bool whole = to - from == tile.count && tile.first + kTile <= selection_.length;
      if (whole && !tile.sparser_than(unpacked_from_)) return visit_whole(tile, own.fetch(tile.first, kTile)...);
      for (; from < to; from += step_) {
        const int64_t stop = std::min(to, from + step_);
        visit(tile, from, stop, located, (stop - from) * row_size_, own.move(tile, from, stop, located)...);
      }
    });
  }
};

enum class Reduction { sum, amax, amin };

// Of numbers or vectors. A NaN wins.
template <Reduction How, class V>
NZPASS_INLINE V combine(V a, V b) {
  if constexpr (How == Reduction::sum) return a + b;
  if constexpr (How == Reduction::amax) return (b > a) | (b != b) ? b : a;
  if constexpr (How == Reduction::amin) return (b < a) | (b != b) ? b : a;
}

// One thread's reduction. A step is summed in the values' own type, and the steps in double precision.
template <int W, Reduction How, class T>
struct Reducer {
  static constexpr bool kWraps = How == Reduction::sum && std::is_integral_v<T>;
  using Own = std::conditional_t<kWraps, uint64_t, T>;
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, Own>;
  const Vector<Own, W> none;
  Vector<Total, W> total;

  explicit Reducer(T identity) : none(splat<Own, W>(identity)), total(cast<Total>(none)) {}

  // Adds values(i) in the lanes of bits(word), a word of `words` at a time.
  template <class Bits, class Values>
  NZPASS_INLINE void add(int64_t words, const Bits& bits, const Values& values) {
    constexpr int ways = 4;
    static_assert(ways * W <= kWord);
    Vector<Own, W> parts[ways] = {none, none, none, none};
    for (int64_t w = 0; w < words; ++w) {
      const uint64_t word = bits(w);
      for (int i = 0; i < kWord && word >> i; i += ways * W) {
        NZPASS_UNROLL
        for (int way = 0; way < ways; ++way) {
          const auto next = (Vector<Own, W>)values(w * kWord + i + way * W);
          parts[way] = where(word >> (i + way * W), combine<How>(parts[way], next), parts[way]);
        }
      }
    }
    const auto sum = combine<How>(combine<How>(parts[0], parts[1]), combine<How>(parts[2], parts[3]));
    total = combine<How>(total, cast<Total>(sum));
  }

  template <class Values>
  NZPASS_INLINE void add_first(int64_t size, const Values& values) {
    add(size / kWord, [](int64_t) { return ~uint64_t{0}; }, values);
    const int64_t done = size / kWord * kWord;
    if (done == size) return;
    auto part = none;
    for (int64_t i = done; i < size; i += W) {
      const uint64_t inside = ~uint64_t{0} >> (kWord - (size - i));
      part = where(inside, combine<How>(part, (Vector<Own, W>)values(i)), part);
    }
    total = combine<How>(total, cast<Total>(part));
  }

  // Calls work(reducer, begin, end) for each chunk, and combines what they find, in order.
  template <class Work>
  static T over(const Chunks& chunks, T identity, const Work& work) {
    std::vector<Total> totals(chunks.count * W);
    chunks.for_each([&](int64_t chunk, int64_t begin, int64_t end) {
      Reducer own(identity);
      work(own, begin, end);
      write(&totals[chunk * W], own.total);
    });
    Total result = identity;
    for (const Total each : totals) result = combine<How>(result, each);
    return result;
  }
};

template <int W, Reduction How, class T, class Formula, class... Operands>
void reduce(const int64_t* data, T* out, int64_t length, int64_t row_size, int64_t unpacked_from,
            int max_threads, T identity, const Formula& formula, const Operands&... operands) {
  const Walk walk(data, length, row_size, (Operands::kBytes + ... + 8), unpacked_from,
                  (operands.flat() && ... && (row_size == 1)), max_threads);
  *out = Reducer<W, How, T>::over(walk.chunks, identity, [&](auto& own, int64_t begin, int64_t end) {
    const auto visit = [&](const Tile&, int64_t, int64_t, Located&, int64_t size, auto... packed) {
      own.add_first(size, [&](int64_t i) NZPASS_LAMBDA { return formula(packed + i...); });
    };
    const auto visit_whole = [&](const Tile& tile, auto... elements) {
      own.add(tile.word_count, [&](int64_t w) { return tile.words[w]; },
              [&](int64_t i) NZPASS_LAMBDA { return formula(elements + i...); });
    };
    walk.run(begin, end, visit, visit_whole, operands...);
  });
}

// With no selection: the formula holds the predicate, and its operands are those of a scan.
template <int W, Reduction How, class T, class Formula, class... Operands>
void reduce_all(T* out, int64_t length, int max_threads, T identity, const Formula& formula,
                const Operands&... operands) {
  const Chunks chunks(ceil_div(length, kBlock), length * (Operands::kBytes + ... + 0), max_threads);
  const auto reduce_range = [&](auto& reducer, int64_t begin, int64_t end, Operands... own) {
    const auto add = [&](int64_t size, auto... blocks) NZPASS_LAMBDA {
      reducer.add_first(size, [&](int64_t i) NZPASS_LAMBDA { return formula(blocks + i...); });
    };
    for (int64_t first = begin * kBlock; first < std::min(end * kBlock, length); first += kBlock) {
      const int64_t size = std::min(kBlock, length - first);
      add(size, own.fetch(first, size)...);
    }
  };
  *out = Reducer<W, How, T>::over(chunks, identity, [&](auto& own, int64_t begin, int64_t end) {
    reduce_range(own, begin, end, operands...);
  });
}

// The other lanes keep their very bits.
template <int W, class T, class V>
NZPASS_INLINE void store_where(uint64_t bits, T* to, V values) {
  using Bits = Vector<Unsigned<sizeof(T)>, W>;
  alignas(64) T narrow[W];
  store(narrow, values);
  write(to, where(bits, read<Bits>(narrow), read<Bits>(to)));
}

// Packs the formula's values, `count` rows of them.
template <int W, class T, class Formula, class... Operands>
void compress_map(const int64_t* data, T* out, int64_t count, int64_t length, int64_t row_size,
                  int max_threads, const Formula& formula, const Operands&... operands) {
  Selection(data, length).used(count, false);
  prepare_pages(out, count * row_size * sizeof(T));
  const Walk walk(data, length, row_size, (Operands::kBytes + ... + 8), 0, false, max_threads);
  const auto visit = [&](const Tile& tile, int64_t from, int64_t, Located&, int64_t size, auto... packed) {
    T* const to = out + (tile.rank + from) * row_size;
    // Whole vectors are stored aligned, and the ends exactly: the next rows may be another thread's.
    const auto end_piece = [&](int64_t begin, int64_t end) __attribute__((noinline)) {
      alignas(64) T values[W];
      store(values, formula(packed + begin...));
      std::memcpy(to + begin, values, (end - begin) * sizeof(T));
    };
    int64_t i = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) / sizeof(T) % W, size);
    if (i > 0) end_piece(0, i);
    for (; i + W <= size; i += W) store(to + i, formula(packed + i...));
    if (i < size) end_piece(i, size);
  };
  walk.chunks.for_each([&](int64_t, int64_t begin, int64_t end) {
    walk.run(begin, end, visit, [](auto...) {}, operands...);
  });
}

// Each step reads its rows before it writes them, so the result may be one of the operands.
template <int W, class Result, class Formula, class... Operands>
void map(const int64_t* data, const Result& result, int64_t length, int64_t row_size,
         int64_t unpacked_from, int max_threads, const Formula& formula, const Operands&... operands) {
  const Walk walk(data, length, row_size, (Operands::kBytes + ... + 8), unpacked_from,
                  (operands.flat() && ... && result.flat()), max_threads);
  walk.chunks.for_each([&](int64_t, int64_t begin, int64_t end) {
    Result own = result;
    own.reserve(walk.capacity());
    const auto visit = [&](const Tile& tile, int64_t from, int64_t to, Located& located, int64_t size, auto... packed) {
      auto* values = own.buffer();
      for (int64_t i = 0; i < size; i += W) store(values + i, formula(packed + i...));
      own.move(tile, from, to, located);
    };
    const auto visit_whole = [&](const Tile& tile, auto... elements) {
      auto* out = own.fetch(tile.first, kTile);
      for (int64_t w = 0; w < tile.word_count; ++w) {
        const uint64_t word = tile.words[w];
        for (int i = 0; i < kWord && word >> i; i += W) {
          const int64_t at = w * kWord + i;
          store_where<W>(word >> i, out + at, formula(elements + at...));
        }
      }
    };
    walk.run(begin, end, visit, visit_whole, operands...);
  });
}

}  // namespace nzpass
#endif
