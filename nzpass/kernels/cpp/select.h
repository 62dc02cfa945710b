// select: a scan that also packs one of its operands, so that it is read once.
//
// The result is allocated before the count is known, from a sample. Operands are contiguous or uniform.
#ifndef NZPASS_SELECT_H
#define NZPASS_SELECT_H

#include <atomic>
#include <vector>

namespace nzpass {

// How many elements to allocate: the estimated count, and `spare` more. 0 where two passes are faster.
template <int W, class T, class Predicate, class... Operands>
int64_t room_for(int64_t length, int64_t spare, int64_t threads, const Predicate& predicate,
                 Operands... operands) {
  // Wider elements may spare fewer, so they need a closer estimate.
  constexpr int run = std::max<int>({W, 16, sizeof(T) * sizeof(T)});
  const bool cached = length * sizeof(T) < kUncachedBytes;
  if (Packer<sizeof(T)>::kLanes == 0 || length / run < kSamples || (cached && threads > 1)) return 0;
  int64_t estimate = 0;
  // If the selected elements come in clusters, a long source needs more places to be as sure.
  for (const uint64_t samples : {kSamples, length / kElementsPerSample}) {
    const int64_t runs = length / run / samples;  // in each stretch, of which one is read
    const double stretch = double(length / run) / samples;
    int64_t found = 0, squares = 0;
    for (uint64_t sample = 0; sample < samples; ++sample) {
      // The places are irregular, so that they do not fall in step with a tensor's rows.
      const uint64_t jitter = (sample * sample * 0x9e3779b97f4a7c15 >> 40) * runs >> 24;
      const int64_t first = (int64_t(int64_t(sample) * stretch) + jitter) * run;
      int64_t own = 0;
      NZPASS_UNROLL
      for (int i = 0; i < run; i += W) own += popcount(predicate(operands + (first + i)...));
      found += own, squares += own * own;
    }
    const double mean = double(found) / samples, scale = double(length) / run;
    const double variance = (double(squares) / samples - mean * mean) / samples * scale * scale;
    estimate = mean * scale;
    if (6 * variance <= double(spare) * spare || length / kElementsPerSample <= kSamples) break;
  }
  return cached && estimate * kBlock < kGatherPerBlock * length ? 0 : estimate + spare;
}

// Fills a whole block's words, and returns how many elements it packed. It may write kBlock.
template <int W, class T, class Predicate, class... Operands>
NZPASS_INLINE int64_t select_block(uint64_t* __restrict__ words, const T* from, T* __restrict__ to,
                                   const Predicate& predicate, Operands... operands) {
  constexpr int lanes = Packer<sizeof(T)>::kLanes, step = std::max({W, lanes, 8});
  int64_t count = 0;
  if constexpr (lanes > 0) {
    int64_t first = 0;
    uint64_t bits[kWord / step];
    const auto test = [&]() NZPASS_LAMBDA {
      (read_ahead(operands + first), ...);
      NZPASS_UNROLL
      for (int i = 0; i < kWord; i += step) {
        uint64_t own = 0;
        NZPASS_UNROLL
        for (int j = 0; j < step; j += W) own |= predicate(operands + (first + i + j)...) << j;
        bits[i / step] = own;
      }
    };
    // A clustered mask has runs of words that need no packing. The first other word ends the search,
    // so that a random mask mispredicts few branches.
    for (; first < kBlock; first += kWord) {
      test();
      uint64_t any = 0, all = ~uint64_t{0} >> (kWord - step);
      NZPASS_UNROLL
      for (uint64_t own : bits) any |= own, all &= own;
      if (any == 0) {
        words[first / kWord] = 0;
      } else if (popcount(all) == step) {
        words[first / kWord] = ~uint64_t{0};
        NZPASS_UNROLL
        for (int i = 0; i < kWord; i += kVectorBytes / sizeof(T)) write(to + count + i, read<Vector<char>>(from + first + i));
        count += kWord;
      } else {
        break;
      }
    }
    for (; first < kBlock; first += kWord) {
      test();
      NZPASS_UNROLL
      for (int i = 0; i < kWord; i += lanes) {
        if (i % step == 0) write((char*)(words + first / kWord) + i / 8, Unsigned<step / 8>(bits[i / step]));
        const uint64_t own = bits[i / step] >> i % step & ~uint64_t{0} >> (kWord - lanes);
        Packer<sizeof(T)>::pack(own, (const char*)(from + first + i), (char*)(to + count));
        count += popcount(own);
      }
    }
  }
  return count;
}

// Copies to memory that will not stay in the caches, without reading its old lines first.
inline void stream(char* to, const char* from, int64_t bytes) {
  int64_t done = 0;
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  done = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(to) % 64);
  std::memcpy(to, from, done);
  for (; done + 64 <= bytes; done += 64) {
    for (int half : {0, 32}) _mm256_stream_si256((__m256i*)(to + done + half), read<__m256i>(from + done + half));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

// Writes the selection. If the count is at most `room`, `packed` then holds the selected elements
// of `source`, and zeros. A negative `room` asks for room_for instead, in selection[0].
// finish(values, count) may change packed elements in place, up to the end of their last word.
//
// Threads take chunks in order, pack them into a buffer, and copy that out once they know the
// counts of the chunks before. A count that is late they work out themselves, so none waits long.
template <int W, class T, class Predicate, class Finish, class... Operands>
void select(int64_t* selection, int64_t length, const T* source, void* result, int64_t room,
            int64_t spare, int max_threads, const Predicate& predicate, const Finish& finish,
            const Operands&... operands) {
  constexpr int64_t chunk_blocks = kChunkBytes / sizeof(T) / kBlock;
  const int64_t blocks = ceil_div(length, kBlock), chunks = ceil_div(blocks, chunk_blocks);
  const int64_t bytes = length * sizeof(T), threads = threads_for(chunks, bytes, max_threads);
  if (room < 0) {
    selection[0] = room_for<W, T>(length, spare, threads, predicate, operands.whole()...);
    return;
  }
  if (room == 0) return scan<W>(selection, length, max_threads, predicate, operands...);
  T* const packed = static_cast<T*>(result);
  // Threads that write side by side would each fault in the same huge page.
  if (prepare_pages(packed, room * sizeof(T)) && threads > 1) {
    parallel(room, room * sizeof(T), max_threads, [=](int64_t begin, int64_t end) {
      for (; begin < end; begin += 4096 / sizeof(T)) *(char*)(packed + begin) = 0;
    });
  }
  const bool streamed = room * sizeof(T) >= kUncachedBytes;
  uint64_t* const words = reinterpret_cast<uint64_t*>(selection);
  int64_t* const starts = selection + blocks * kBlockWords;
  std::vector<std::atomic<int64_t>> counts(chunks);  // one more than each, and 0 until it is known
  std::atomic<int64_t> taken = 0;

  const auto work = [&](Operands... own) {
    const auto look = [&](int64_t block, uint64_t* bits) __attribute__((noinline)) {
      const int64_t size = std::min(kBlock, length - block * kBlock);
      scan_block<W>(bits, size, predicate, own.fetch(block * kBlock, size)...);
      return count_block(bits);
    };
    const auto pack = [&](int64_t block, T* to) -> int64_t {
      const int64_t first = block * kBlock, size = std::min(kBlock, length - first);
      uint64_t* const bits = words + block * kBlockWords;
      if (Packer<sizeof(T)>::kLanes > 0 && size == kBlock) {
        return select_block<W>(bits, source + first, to, predicate, own.whole() + first...);
      }
      look(block, bits);
      int64_t count = 0;
      for (int64_t i = 0; i < size; ++i) {
        std::memcpy(to + count, source + first + i, sizeof(T));
        count += bits[i / kWord] >> i % kWord & 1;
      }
      return count;
    };
    const auto count_of = [&](int64_t chunk) {
      for (int tries = 0; tries < kPatience; ++tries) {
        if (const int64_t known = counts[chunk].load(std::memory_order_relaxed)) return known - 1;
      }
      int64_t count = 0;
      uint64_t bits[kBlockWords];
      for (int64_t i = 0; i < chunk_blocks; ++i) count += look(chunk * chunk_blocks + i, bits);
      counts[chunk].store(count + 1, std::memory_order_relaxed);
      return count;
    };

    // One thread needs no buffer while a chunk is sure to fit.
    const auto is_direct = [&](int64_t rank) {
      return threads == 1 && !streamed && rank + chunk_blocks * kBlock + kWord <= room;
    };
    alignas(64) char buffer[kChunkBytes];
    int64_t summed = 0, rank = 0;  // `rank` elements are selected in `summed` chunks
    T* unfinished = packed;  // It stays aligned, or each load would wait for the store before it.
    for (int64_t chunk; (chunk = taken++) < chunks;) {
      const bool direct = is_direct(rank);
      T* const to = direct ? packed + rank : unfinished = reinterpret_cast<T*>(buffer);
      int64_t count = 0;
      for (int64_t block = chunk * chunk_blocks; block < std::min(blocks, (chunk + 1) * chunk_blocks); ++block) {
        const int64_t ready = (to + count - unfinished) / kWord * kWord;
        count += starts[block + 1] = pack(block, to + count);
        finish(unfinished, ready);
        unfinished += ready;
      }
      if (!direct || !is_direct(rank + count) || chunk + 1 == chunks) finish(unfinished, to + count - unfinished);
      counts[chunk].store(count + 1, std::memory_order_relaxed);
      while (summed < chunk) rank += count_of(summed++);
      if (!direct && rank + count <= room) {
        if (streamed) stream((char*)(packed + rank), buffer, count * sizeof(T));
        else std::memcpy(packed + rank, buffer, count * sizeof(T));
      }
      rank += count, ++summed;
    }
  };
  parallel(threads, bytes, max_threads, [&](int64_t, int64_t) { work(operands...); });
  // torch.save writes a tensor's whole storage.
  const int64_t count = sum_blocks(starts, blocks);
  if (count < room) clear(packed + count, (room - count) * sizeof(T), max_threads);
}

}  // namespace nzpass
#endif
