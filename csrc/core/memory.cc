#include "core/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "core/error.h"
#include "core/scratch_cache.h"

namespace opreg {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMaxBytes = size_t{1} << 42;

// AddressSanitizer sees overruns only in blocks from malloc that are of the exact size.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactBlocks = true;
#else
constexpr bool kExactBlocks = false;
#endif

bool is_mapped(size_t bytes) { return !kExactBlocks && bytes >= kHugePage; }

size_t mapped_size(size_t bytes) { return round_up(bytes, size_t{64} << 10); }

// Maps more than is needed, then trims to a start on a huge page.
void* map_aligned(size_t bytes) {
  const size_t size = mapped_size(bytes);
  void* mapped =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* start = static_cast<char*>(mapped) + lead;
  if (lead != 0) munmap(mapped, lead);
  munmap(start + size, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
  return start;
}

// Aligns a block from malloc, and notes in the byte before it how far it moved. glibc's
// posix_memalign misses the per-thread cache, and leaves crumbs all over the heap.
void* malloc_aligned(size_t bytes) {
  if (kExactBlocks) {
    void* block = nullptr;
    return posix_memalign(&block, kCacheLine, std::max<size_t>(bytes, 1)) == 0 ? block : nullptr;
  }
  auto* start = static_cast<uint8_t*>(std::malloc(bytes + kCacheLine));
  if (!start) return nullptr;
  const size_t lead = kCacheLine - reinterpret_cast<uintptr_t>(start) % kCacheLine;
  start[lead - 1] = static_cast<uint8_t>(lead);
  return start + lead;
}

void free_aligned(void* block) {
  auto* start = static_cast<uint8_t*>(block);
  std::free(kExactBlocks ? start : start - start[-1]);
}

struct ScratchCache {
  struct Block {
    void* data;
    size_t capacity;
  };
  static constexpr size_t kMaxBlocks = 16;
  static constexpr size_t kMaxTotal = kExactBlocks ? 0 : size_t{256} << 20;

  ScratchCache() { blocks.reserve(kMaxBlocks + 1); }
  ~ScratchCache() { clear(); }

  void clear() {
    while (!blocks.empty()) drop(blocks.end() - 1);
  }

  Block take(size_t bytes) {
    const auto fit = first_fit(bytes);
    if (fit != blocks.end()) return remove(fit);
    if (!blocks.empty()) drop(blocks.end() - 1);  // The new block can do this one's work.
    return {allocate_host(bytes), bytes};
  }

  void put_back(Block block) {
    blocks.insert(first_fit(block.capacity), block);
    total += block.capacity;
    if (blocks.size() > kMaxBlocks) drop(blocks.begin());
    while (total > kMaxTotal) drop(blocks.end() - 1);
  }

 private:
  using Position = std::vector<Block>::iterator;

  Position first_fit(size_t bytes) {
    return std::find_if(blocks.begin(), blocks.end(), [&](Block b) { return b.capacity >= bytes; });
  }

  Block remove(Position position) {
    const Block block = *position;
    blocks.erase(position);
    total -= block.capacity;
    return block;
  }

  void drop(Position position) {
    const Block block = remove(position);
    free_host(block.data, block.capacity);
  }

  std::vector<Block> blocks;  // By rising capacity.
  size_t total = 0;
};

thread_local ScratchCache scratch_cache;

}  // namespace

void* allocate_host(size_t bytes) {
  OPREG_CHECK(bytes <= kMaxBytes, "cannot allocate ", bytes, " bytes: the limit is 4 TiB");
  void* block = is_mapped(bytes) ? map_aligned(bytes) : malloc_aligned(bytes);
  OPREG_CHECK(block, "out of memory: cannot allocate ", bytes, " bytes");
  return block;
}

void free_host(void* block, size_t bytes) {
  if (is_mapped(bytes)) {
    munmap(block, mapped_size(bytes));
  } else {
    free_aligned(block);
  }
}

ScratchBlock::ScratchBlock(int64_t count, size_t element_size) {
  const auto block = scratch_cache.take(checked_mul(count, static_cast<int64_t>(element_size)));
  data_ = block.data;
  capacity_ = block.capacity;
}

ScratchBlock::~ScratchBlock() { scratch_cache.put_back({data_, capacity_}); }

void release_scratch() { scratch_cache.clear(); }

}  // namespace opreg
