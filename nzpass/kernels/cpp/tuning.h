// The measured numbers of the CPU kernels. docs/kernels.md says how to measure them again.
#ifndef NZPASS_TUNING_H
#define NZPASS_TUNING_H

namespace nzpass {

// A thread is worth waking for this many bytes of memory traffic.
constexpr int64_t kGrainBytes = 128 << 10;

// Below this many set bits in 1024, skipping the empty bytes beats a vector pass over all.
constexpr int64_t kSparsePerBlock = 56;

// Below this many set bits in 1024, a gather beats reading all the source to compress it.
constexpr int64_t kGatherPerBlock = 28;

// Above this many set bits in 1024, 1-D positions are written straight from the words.
constexpr int64_t kDirectPerBlock = 640;

// A result of this many bytes asks for huge pages.
constexpr int64_t kHugePageBytes = 4 << 20;

// Bits handled at a time: their 32-bit positions stay in the level-1 cache.
constexpr int64_t kTile = 2048;

}  // namespace nzpass
#endif
