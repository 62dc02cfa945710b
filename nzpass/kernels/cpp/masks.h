// Added to Inductor's own kernels: ATen loads and stores a vector of bools one lane at a time.
#if !defined(NZPASS_MASKS_H) && (defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512))
#define NZPASS_MASKS_H

namespace nzpass {

template <class T>
using MaskLanes = Vector<std::make_signed_t<Unsigned<sizeof(T)>>>;

template <class T, int N>
NZPASS_INLINE void store_mask(const at::vec::VectorizedN<T, N>& mask, bool* to, int count) {
  constexpr int width = kWidth<MaskLanes<T>>;
  constexpr uint64_t ones = 0x0101010101010101;
  uint64_t bits = 0, bytes[N * width / 8];
  for (int n = 0; n < N; ++n) bits |= lane_bits(read<MaskLanes<T>>(&mask[n])) << n * width;
  for (uint64_t& eight : bytes) {
    eight = (((bits & 255) * ones & 0x8040201008040201) + 127 * ones) >> 7 & ones;
    bits >>= 8;
  }
  std::memcpy(to, bytes, count);
}

template <class T, int N>
NZPASS_INLINE at::vec::VectorizedN<T, N> load_mask(const bool* from, int count) {
  Vector<int8_t, kWidth<MaskLanes<T>>> bytes[N] = {};
  std::memcpy(bytes, from, count);
  at::vec::VectorizedN<T, N> mask;
  for (int n = 0; n < N; ++n) {
    const MaskLanes<T> lanes = cast<Lane<MaskLanes<T>>>(bytes[n]) != 0;
    mask[n] = at::vec::Vectorized<T>::loadu(&lanes);
  }
  return mask;
}

}  // namespace nzpass

#define NZPASS_MASK(T, N)                                                                   \
  template <>                                                                               \
  inline void at::vec::VecMask<T, N>::store(bool* to, int count) {                          \
    nzpass::store_mask(mask_, to, count);                                                   \
  }                                                                                         \
  template <>                                                                               \
  template <>                                                                               \
  inline at::vec::VecMask<T, N> at::vec::VecMask<T, N>::from(const bool* from, int count) { \
    return nzpass::load_mask<T, N>(from, count);                                            \
  }
NZPASS_MASK(float, 1)
NZPASS_MASK(float, 2)
NZPASS_MASK(int32_t, 1)
NZPASS_MASK(int64_t, 2)
NZPASS_MASK(double, 2)

#endif
