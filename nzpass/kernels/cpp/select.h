// select: a scan that also packs one of its operands, so that it is read once. It runs on one thread.
//
// The result is allocated before the count is known, from a sample. Operands are contiguous or uniform.
#ifndef NZPASS_SELECT_H
#define NZPASS_SELECT_H

namespace nzpass {

// How many elements to allocate: the estimated count, and `spare` more. 0 where two passes are faster.
template <int W, class T, class Predicate, class... Operands>
int64_t room_for(int64_t length, int64_t spare, const Predicate& predicate, Operands... operands) {
  // Wider elements may spare fewer, so they need a closer estimate.
  constexpr int run = std::max<int>({W, 16, sizeof(T) * sizeof(T)});
  const int64_t runs = length / run / kSamples;  // in each stretch, of which one is read
  if (Packer<sizeof(T)>::kLanes == 0 || runs == 0) return 0;
  int64_t found = 0;
  for (uint64_t sample = 0; sample < kSamples; ++sample) {
    // The places are irregular, so that they do not fall in step with a tensor's rows.
    const uint64_t jitter = (sample * sample * 0x9e3779b97f4a7c15 >> 40) * runs >> 24;
    const int64_t first = (sample * (length / run) / kSamples + jitter) * run;
    NZPASS_UNROLL
    for (int i = 0; i < run; i += W) found += popcount(predicate(operands + (first + i)...));
  }
  const int64_t estimate = double(found) / (kSamples * run) * length;
  const bool cached = length * sizeof(T) < kUncachedBytes;
  return cached && estimate * kBlock < kGatherPerBlock * length ? 0 : estimate + spare;
}

// Fills a whole block's words, and returns the end of what it packed. It may write kBlock elements.
template <int W, class T, class Predicate, class... Operands>
NZPASS_INLINE T* select_block(uint64_t* __restrict__ words, const T* from, T* __restrict__ to,
                              const Predicate& predicate, Operands... operands) {
  constexpr int lanes = Packer<sizeof(T)>::kLanes, step = std::max({W, lanes, 8});
  if constexpr (lanes > 0) {
    _Pragma("GCC unroll 4")
    for (int i = 0; i < kBlock; i += step) {
      uint64_t bits = 0;
      NZPASS_UNROLL
      for (int j = 0; j < step; j += W) bits |= predicate(operands + (i + j)...) << j;
      write(reinterpret_cast<char*>(words) + i / 8, Unsigned<step / 8>(bits));
      NZPASS_UNROLL
      for (int j = 0; j < step; j += lanes) {
        const uint64_t own = bits >> j & ~uint64_t{0} >> (kWord - lanes);
        Packer<sizeof(T)>::pack(own, (const char*)(from + i + j), (char*)to);
        to += popcount(own);
      }
    }
  }
  return to;
}

// Writes the selection. If the count is at most `room - kBlock`, `packed` then holds the selected
// elements of `source`, and zeros. A negative `room` asks for room_for instead, in selection[0].
template <int W, class T, class Predicate, class... Operands>
void select(int64_t* selection, int64_t length, const T* source, T* packed, int64_t room,
            int64_t spare, const Predicate& predicate, Operands... operands) {
  if (room < 0) {
    selection[0] = room_for<W, T>(length, spare, predicate, operands.whole()...);
    return;
  }
  if (room == 0) return scan<W>(selection, length, 1, predicate, operands...);
  prepare_pages(packed, room * sizeof(T));
  const int64_t blocks = ceil_div(length, kBlock);
  uint64_t* words = reinterpret_cast<uint64_t*>(selection);
  int64_t* starts = selection + blocks * kBlockWords;
  int64_t count = 0;
  for (int64_t first = 0; first < length; first += kBlock, words += kBlockWords) {
    const int64_t size = std::min(kBlock, length - first);
    const bool fits = count + kBlock <= room;
    *starts++ = count;
    if (Packer<sizeof(T)>::kLanes > 0 && fits && size == kBlock) {
      count = select_block<W>(words, source + first, packed + count, predicate, operands.whole() + first...) - packed;
      continue;
    }
    scan_block<W>(words, size, predicate, operands.fetch(first, size)...);
    for (int64_t i = 0, rank = count; fits && i < size; ++i) {
      std::memcpy(packed + rank, source + first + i, sizeof(T));
      rank += words[i / kWord] >> i % kWord & 1;
    }
    count += count_block(words);
  }
  *starts = count;
  // torch.save writes a tensor's whole storage.
  if (count < room) std::memset((char*)(packed + count), 0, (room - count) * sizeof(T));
}

}  // namespace nzpass
#endif
