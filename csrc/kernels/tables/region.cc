#include "kernels/tables/region.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>

namespace opreg::tables {
namespace {

constexpr size_t kPage = 64 << 10;  // A multiple of every system's.
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kAddresses = size_t{1} << 46;  // Half of what x86-64 gives a process.
constexpr char kPrefix[] = "opreg-", kSuffix[] = ".rows";

struct Registry {
  std::mutex mutex;
  std::map<const char*, std::pair<Region*, std::weak_ptr<Region>>> regions;
  std::set<std::string> swept;
  size_t reserved = 0;
};

// Never destroyed, since a tensor may outlive the statics.
Registry& registry = *new Registry;

const int kSurvivesFork =
    pthread_atfork([] { registry.mutex.lock(); }, [] { registry.mutex.unlock(); },
                   [] { registry.mutex.unlock(); });

// A small share of the addresses that are left, so that thousands of tables fit.
size_t room_to_grow(bool in_file) {
  rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &limit);
  const size_t all = std::min<rlim_t>(limit.rlim_cur, kAddresses);
  const size_t left = all - std::min(all, registry.reserved);
  const size_t ram = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return in_file ? left / 32 : std::min(left / 128, 2 * ram);
}

// A file in use is locked.
void remove_abandoned_files(const std::string& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    const bool ours = name.size() == strlen(kPrefix) + 6 + strlen(kSuffix) &&
                      name.rfind(kPrefix, 0) == 0 && entry.path().extension() == kSuffix;
    const int file = ours ? open(entry.path().c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW) : -1;
    if (file < 0) continue;
    if (flock(file, LOCK_EX | LOCK_NB) == 0) unlink(entry.path().c_str());
    close(file);
  }
}

// Returns an errno.
int extend_file(int file, [[maybe_unused]] size_t from, size_t to) {
#ifdef __linux__
  int failure = EINTR;
  while (failure == EINTR) failure = posix_fallocate(file, from, to - from);
  return failure;
#else
  return ftruncate(file, to) == 0 ? 0 : errno;
#endif
}

void drop_from_cache([[maybe_unused]] int file, [[maybe_unused]] size_t start,
                     [[maybe_unused]] size_t bytes) {
#ifdef POSIX_FADV_DONTNEED
  posix_fadvise(file, start, bytes, POSIX_FADV_DONTNEED);
#endif
}

void ask_for_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace

std::shared_ptr<Region> Region::make(size_t bytes, const std::string& folder) {
  OPREG_CHECK(bytes < kAddresses / 4, "cannot map ", bytes, " bytes: the limit is 16 TiB");
  const std::shared_ptr<Region> region(new Region);
  {
    const std::lock_guard lock(registry.mutex);
    region->folder_ = folder;
    if (!folder.empty()) region->open_file();
    region->reserve(bytes);
    registry.regions[region->data_] = {region.get(), region};
    registry.reserved += region->reserved_;
  }
  region->grow(bytes);
  return region;
}

std::shared_ptr<Region> Region::at(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  const std::lock_guard lock(registry.mutex);
  const auto after = registry.regions.upper_bound(byte);
  if (after == registry.regions.begin()) return nullptr;
  const auto& [region, handle] = std::prev(after)->second;
  return byte < region->data_ + region->reserved_ ? handle.lock() : nullptr;
}

void Region::open_file() {
  [[maybe_unused]] static const int at_exit = std::atexit(remove_files);
  OPREG_CHECK(folder_.find('\0') == std::string::npos, "a folder's name cannot hold a zero byte");
  std::error_code failure;
  std::filesystem::create_directories(folder_, failure);
  if (!failure) folder_ = std::filesystem::absolute(folder_, failure).string();
  OPREG_CHECK(!failure, "cannot make the folder '", folder_, "': ", failure.message());
  if (registry.swept.insert(folder_).second) remove_abandoned_files(folder_);
  path_ = concat({folder_, "/", kPrefix, "XXXXXX", kSuffix});
  file_ = mkostemps(path_.data(), strlen(kSuffix), O_CLOEXEC);
  OPREG_CHECK(file_ >= 0, "cannot make a file in '", folder_, "': ", strerror(errno));
  creator_ = getpid();
  flock(file_, LOCK_EX);
}

void Region::reserve(size_t bytes) {
  const size_t least = 2 * bytes + kHugePage;
  for (const size_t wanted : {std::max(least, room_to_grow(file_ >= 0)), least, bytes + 1}) {
    const size_t size = round_up(wanted, kHugePage);
    void* start = mmap(nullptr, size + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) continue;
    const size_t lead = -reinterpret_cast<uintptr_t>(start) % kHugePage;
    data_ = static_cast<char*>(start) + lead, reserved_ = size;
    if (lead != 0) munmap(start, lead);
    munmap(data_ + size, kHugePage - lead);
    if (file_ < 0) return ask_for_huge_pages(data_, size);
    start = mmap(data_, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file_, 0);
    OPREG_CHECK(start != MAP_FAILED, "cannot map '", path_, "': ", strerror(errno));
    madvise(data_, size, MADV_RANDOM);
    return;
  }
  OPREG_FAIL("out of memory: cannot reserve addresses for ", bytes, " bytes");
}

bool Region::grow(size_t bytes) {
  if (bytes > reserved_) return false;
  if (bytes > usable_) {
    const size_t usable = round_up(bytes, bytes < kHugePage ? kPage : kHugePage);
    if (file_ >= 0) {
      const int failure = extend_file(file_, usable_, usable);
      OPREG_CHECK(failure == 0, "cannot make room for ", bytes, " bytes in '", folder_,
                  "': ", strerror(failure));
    } else {
      OPREG_CHECK(mprotect(data_ + usable_, usable - usable_, PROT_READ | PROT_WRITE) == 0,
                  "out of memory: cannot grow to ", bytes, " bytes");
    }
    usable_ = usable;
  }
  size_ = std::max(size_, bytes);
  return true;
}

void Region::advise(const void* start, size_t bytes, Advice advice) const {
  if (file_ < 0) return;
  const size_t offset = static_cast<const char*>(start) - data_;
  const size_t first = offset / kPage * kPage;
  const size_t last = std::min<size_t>(round_up(offset + bytes, kPage), usable_);
  if (advice == Advice::ReadAhead) {
    // One request is cut to the device's largest transfer.
    for (size_t at = first; at < last; at += 2 * kPage) {
      madvise(data_ + at, std::min(2 * kPage, last - at), MADV_WILLNEED);
    }
    return;
  }
  if (advice == Advice::WriteOut) msync(data_ + first, last - first, MS_SYNC);
  madvise(data_ + first, last - first, MADV_DONTNEED);
  if (advice == Advice::WriteOut) drop_from_cache(file_, first, last - first);
}

void Region::remove_files() {
  const std::lock_guard lock(registry.mutex);
  for (const auto& [data, each] : registry.regions) {
    if (each.first->creator_ == getpid()) unlink(each.first->path_.c_str());
  }
}

Region::~Region() {
  {
    const std::lock_guard lock(registry.mutex);
    if (registry.regions.erase(data_)) registry.reserved -= reserved_;
  }
  if (data_) munmap(data_, reserved_);
  if (creator_ == getpid()) unlink(path_.c_str());
  if (file_ >= 0) close(file_);
}

Tensor reserved_zeros(DType dtype, const Shape& shape, const std::string& folder) {
  const auto region = Region::make(shape.checked_size() * element_size(dtype), folder);
  return Tensor::borrow({dtype, {}, shape}, region->data(), region, true);
}

Tensor grown(const Tensor& tensor, int64_t rows) {
  const TensorInfo info = {tensor.dtype(), {}, tensor.shape().with(0, rows)};
  const size_t bytes = tensor.bytes(),
               wanted = info.shape.checked_size() * element_size(info.dtype);
  const auto* from = static_cast<const char*>(tensor.raw());
  const auto region = Region::at(from);
  if (region && region->data() == from && region->size() == bytes && region->grow(wanted)) {
    return Tensor::borrow(info, region->data(), region, true);
  }
  Tensor moved = reserved_zeros(info.dtype, info.shape, region ? region->folder() : "");
  const bool give_back = !tensor.shared() && reinterpret_cast<uintptr_t>(from) % kPage == 0;
  for (size_t at = 0; at < bytes; at += kHugePage) {
    const size_t part = std::min(kHugePage, bytes - at);
    std::memcpy(static_cast<char*>(moved.raw()) + at, from + at, part);
    if (give_back && part == kHugePage) madvise(const_cast<char*>(from) + at, part, MADV_DONTNEED);
  }
  return moved;
}

}  // namespace opreg::tables
