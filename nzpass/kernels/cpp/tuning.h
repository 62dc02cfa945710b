// The measured numbers of the CPU kernels. docs/kernels.md says how to measure them again.
#ifndef NZPASS_TUNING_H
#define NZPASS_TUNING_H

namespace nzpass {

// A thread is worth waking for this many bytes of memory traffic.
constexpr int64_t kGrainBytes = 128 << 10;

// Below this many set bits in 1024, walking the bits beats a vector pass over the words.
constexpr int64_t kSparsePerBlock = 32;

// Below this many set bits in 1024, a gather beats reading all the source to compress it.
constexpr int64_t kGatherPerBlock = 48;

// Bits handled at a time: their 32-bit positions stay in the level-1 cache.
constexpr int64_t kTile = 2048;

}  // namespace nzpass
#endif
