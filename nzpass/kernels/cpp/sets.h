// What a predicate searches: a set, built once a call in the form that suits its values, or a table.
#ifndef NZPASS_SETS_H
#define NZPASS_SETS_H

#include <atomic>
#include <vector>

namespace nzpass {

// The bit of `table` at each lane's index.
template <class V>
NZPASS_INLINE uint64_t table_bits(const uint32_t* table, V index) {
  const V word = index >> 5;
  V words = {};
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof word == 64) words = (V)_mm512_i32gather_epi32((__m512i)word, table, 4);
  else
#endif
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  if constexpr (sizeof word == 32) words = (V)_mm256_i32gather_epi32((const int*)table, (__m256i)word, 4);
  else
#endif
  {
    NZPASS_UNROLL
    for (int i = 0; i < kWidth<V>; ++i) words[i] = table[word[i]];
  }
  return lt(cast<int32_t>(words << (~index & 31)), Vector<int32_t, kWidth<V>>{});
}

// T is the type of a lane, which is float for a set of half-precision values.
// Size is the number of members if that is a small constant, and otherwise -1.
template <class T, int64_t Size>
class Set {
  using Key = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  enum class Method { chain, table, hash };

  Method method_;
  T chain_[kChainMembers];
  int64_t chain_size_ = 0;
  // For a table, one bit for each key from `low_`, and a clear one for all the others.
  // For a hash, a filter that most keys fail, so that few of them probe the slots.
  std::vector<uint32_t> bits_;
  Key low_ = 0, span_ = 0;
  int filter_shift_ = 0, slot_shift_ = 0;
  // Open addressing. A free slot holds `low_`, which is a member too.
  std::vector<Key> slots_;

  // Equal values have equal keys. A NaN's key is no member's.
  template <class V>
  static NZPASS_INLINE auto keys_of(V values) {
    using Keys = Vector<Key, kWidth<V>>;
    if constexpr (std::is_integral_v<T>) {
      return cast<Key>(values);
    } else {
      return values == 0 ? Keys{} : (Keys)values;
    }
  }
  static Key key_of(T value) { return keys_of(Vector<T, 2>{value, value})[0]; }

  template <class K>
  static NZPASS_INLINE K mix(K key) {
    return key * Key(0x9e3779b97f4a7c15 >> (64 - 8 * sizeof(Key)) | 1);
  }

  NZPASS_INLINE size_t find(Key key) const {
    size_t slot = mix(key) >> slot_shift_;
    while ((slots_[slot] != key) & (slots_[slot] != low_)) slot = (slot + 1) & (slots_.size() - 1);
    return slot;
  }

  void mark(Key bit) { bits_[bit >> 5] |= uint32_t{1} << (bit & 31); }

 public:
  // `lookups` says how much building is worth.
  template <class Stored>
  Set(const Stored* members, int64_t size, int64_t lookups) {
    if (size <= kChainMembers) {
      method_ = Method::chain;
      for (; chain_size_ < size; ++chain_size_) chain_[chain_size_] = members[chain_size_];
      return;
    }
    if constexpr (std::is_integral_v<T>) {
      T low = members[0], high = low;
      for (int64_t i = 0; i < size; ++i) {
        low = std::min(low, members[i]), high = std::max(high, members[i]);
      }
      const uint64_t distance = uint64_t(high) - uint64_t(low);
      if (distance < uint64_t(std::min(kTableBits, 256 * (size + lookups)))) {
        method_ = Method::table, low_ = key_of(low), span_ = distance + 1;
        bits_.resize(span_ / 32 + 1);
        for (int64_t i = 0; i < size; ++i) mark(key_of(members[i]) - low_);
        return;
      }
    }
    const Stored* first = std::find_if(members, members + size, [](T m) { return m == m; });
    method_ = first == members + size ? Method::chain : Method::hash;
    if (method_ == Method::chain) return;
    constexpr int key_bits = 8 * sizeof(Key);
    const int slot_bits = std::min(65 - __builtin_clzll(size - 1) + (size < 1 << 15), key_bits);
    const int filter_bits = std::min(std::max(slot_bits + 4, 16), 31);
    slot_shift_ = key_bits - slot_bits, filter_shift_ = key_bits - filter_bits;
    low_ = key_of(*first);
    slots_.assign(size_t{1} << slot_bits, low_);
    bits_.resize(size_t{1} << (filter_bits - 5));
    for (int64_t i = 0; i < size; ++i) {
      if (T(members[i]) != T(members[i])) continue;
      const Key key = key_of(members[i]);
      mark(mix(key) >> filter_shift_);
      slots_[find(key)] = key;
    }
  }

  template <class V>
  NZPASS_INLINE uint64_t holds(V values) const {
    constexpr bool unrolled = 0 <= Size && Size <= kChainMembers;
    if (unrolled || method_ == Method::chain) {
      const int64_t size = unrolled ? Size : chain_size_;
#if defined(CPU_CAPABILITY_AVX512)
      // On AMD, arithmetic has several times the throughput of a compare into a mask register.
      if constexpr (std::is_integral_v<T>) {
        auto nearest = ~Wrapping<V>{};
        _Pragma("GCC unroll 8")
        for (int64_t i = 0; i < size; ++i) {
          const auto difference = (Wrapping<V>)(values ^ chain_[i]);
          nearest = difference < nearest ? difference : nearest;
        }
        return eq((V)nearest, V{});
      }
#endif
      decltype(values == values) found = {};
      _Pragma("GCC unroll 8")
      for (int64_t i = 0; i < size; ++i) found |= values == chain_[i];
      return lane_bits(found);
    }
    const auto keys = keys_of(values);
    if (method_ == Method::table) {
      const auto offset = keys - low_;
      return table_bits(bits_.data(), cast<uint32_t>(offset < span_ ? offset : span_));
    }
    uint64_t found = 0;
    uint64_t likely = table_bits(bits_.data(), cast<uint32_t>(mix(keys) >> filter_shift_));
    for (; likely; likely &= likely - 1) {
      const int lane = __builtin_ctzll(likely);
      found |= uint64_t(slots_[find(keys[lane])] == keys[lane]) << lane;
    }
    return found;
  }
};

// A vector of bools, which a predicate gathers from.
class Table {
  const bool* data_;
  int64_t size_;
  mutable std::atomic<bool> missed_ = false;

 public:
  Table(const bool* data, int64_t size) : data_(data), size_(size) {}

  template <class V>
  NZPASS_INLINE uint64_t holds(V indices) const {
    const auto wide = cast<int64_t>(indices);
    const auto places = wide < 0 ? wide + size_ : wide;
    uint64_t found = 0;
    NZPASS_UNROLL
    for (int lane = 0; lane < kWidth<V>; ++lane) {
      if (__builtin_expect(uint64_t(places[lane]) < uint64_t(size_), 1)) {
        found |= uint64_t(read<uint8_t>(data_ + places[lane]) != 0) << lane;
      } else {
        missed_.store(true, std::memory_order_relaxed);
      }
    }
    return found;
  }

  // A thread of the scan could not have thrown.
  void require_all_inside() const {
    if (missed_) {
      throw std::runtime_error("index out of bounds for a mask of size " + std::to_string(size_));
    }
  }
};

}  // namespace nzpass
#endif
