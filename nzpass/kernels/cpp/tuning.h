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

// From this many set bits in 1024, transposing a source beats gathering from it.
constexpr int64_t kTransposePerBlock = 100;

// Above this many set bits in 1024, 1-D positions are written straight from the words.
constexpr int64_t kDirectPerBlock = 640;

// A source of this many bytes is taken to have left the caches before a second pass reads it.
constexpr int64_t kUncachedBytes = 16 << 20;

// A single pass estimates its count from this many places, or else from one in this many elements.
constexpr int64_t kSamples = 1024;
constexpr int64_t kElementsPerSample = 2048;

// A thread of a single pass takes this much of the source at a time. It looks this many times for
// the count of an earlier chunk, which takes about as long as it would to count that itself.
constexpr int64_t kChunkBytes = 64 << 10;
constexpr int kPatience = 1 << 14;

// A result of this many bytes has its pages mapped ahead.
constexpr int64_t kPrepareBytes = 512 << 10;

// isin compares with each member of a set of up to this many.
constexpr int64_t kChainMembers = 8;

// The caps on tables that are sized by the data's range: 2 MiB for isin, and 4 MiB for a sort.
constexpr int64_t kTableBits = 1 << 24;
constexpr int64_t kCountingSpan = 1 << 20;

// The most bits that one pass of a radix sort orders by.
constexpr int kDigitBits = 11;

// A row of up to this many is sorted by counting the smaller items.
constexpr int64_t kRankSortLength = 128;

// A few ranks of a row of this length are found between two of kRankSamples sampled values.
constexpr int64_t kSampledLength = 512;
constexpr int64_t kRankSamples = 2048;

// Up to this many first ranks are found in one pass, by insertion.
constexpr int64_t kLeadingRanks = 16;

// So many addresses are loaded before the first store to one of them.
constexpr int kBatch = 8;

// So many binary searches run side by side, which hides the time of each load.
constexpr int kSearches = 8;

// From this many windows of ranks, one sort serves them all.
constexpr int64_t kSortedWindows = 8;

// Keys are ranked in a bit table if it has at most this many bits for each, and kTableBits.
constexpr int64_t kBitsPerKey = 64;

// A run of up to this many items is sorted by insertion.
constexpr int64_t kInsertionLength = 32;

// A thread copies this many bytes across the rows of a transposed tensor, and this many in all.
constexpr int64_t kPanelRowBytes = 256;
constexpr int64_t kPanelBytes = 512 << 10;

// Bits handled at a time: their 32-bit positions stay in the level-1 cache.
constexpr int64_t kTile = 2048;

}  // namespace nzpass
#endif
