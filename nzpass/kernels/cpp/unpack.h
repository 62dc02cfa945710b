// unpack: writes a selection's bits as a bool tensor.
#ifndef NZPASS_UNPACK_H
#define NZPASS_UNPACK_H

namespace nzpass {

// Writes exactly 64 bytes.
NZPASS_INLINE void unpack_word(uint64_t bits, char* out) {
#if defined(CPU_CAPABILITY_AVX512)
  write(out, _mm512_maskz_set1_epi8(bits, 1));
#else
  NZPASS_UNROLL
  for (int i = 0; i < kWord; i += 8) {
    // Copies the byte eight times, keeps bit k of copy k, and carries it to the top of its byte.
    const uint64_t kept = (bits >> i & 255) * 0x0101010101010101 & 0x8040201008040201;
    write(out + i, (kept + 0x7f7f7f7f7f7f7f7f) >> 7 & 0x0101010101010101);
  }
#endif
}

inline void unpack(const int64_t* words, bool* mask, int64_t length, int max_threads) {
  char* out = reinterpret_cast<char*>(mask);
  const int64_t whole = length / kWord;
  parallel(whole, length, max_threads, [=](int64_t begin, int64_t end) {
    for (int64_t w = begin; w < end; ++w) unpack_word(words[w], out + w * kWord);
  });
  for (int64_t i = whole * kWord; i < length; ++i) out[i] = words[whole] >> i % kWord & 1;
}

}  // namespace nzpass
#endif
