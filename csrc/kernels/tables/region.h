// Memory that grows where it is, because its addresses were reserved at the start.
#pragma once

#include <memory>
#include <string>

#include "core/tensor.h"

namespace opreg::tables {

// Zeros, in RAM or in a mapped file. The file is working memory and goes with the region; one that
// a killed process left is removed by the next process to use the folder.
class Region {
 public:
  // An empty `folder` asks for RAM.
  static std::shared_ptr<Region> make(size_t bytes, const std::string& folder = {});
  // The region that an address is in, or null.
  static std::shared_ptr<Region> at(const void* address);

  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  char* data() const { return data_; }
  size_t size() const { return size_; }
  const std::string& folder() const { return folder_; }

  // Adds zeros, or returns false if the reserved addresses run out. A full disk is an Error here,
  // and not a signal when the page is first written.
  bool grow(size_t bytes);

  // For one pass through a file, which is otherwise read a page at a time. None changes any data.
  enum class Advice { ReadAhead, Unmap, WriteOut };
  void advise(const void* start, size_t bytes, Advice advice) const;

 private:
  Region() = default;
  void open_file();
  void reserve(size_t bytes);
  static void remove_files();

  char* data_ = nullptr;
  size_t size_ = 0, usable_ = 0, reserved_ = 0;
  std::string folder_, path_;
  int file_ = -1, creator_ = 0;
};

// Zeros in a region of their own.
Tensor reserved_zeros(DType dtype, const Shape& shape, const std::string& folder = {});

// `tensor` followed by zeros, up to `rows` rows. It stays where it is if it fills a region. If not,
// it moves to one, and gives its memory back on the way unless something else can see that.
Tensor grown(const Tensor& tensor, int64_t rows);

}  // namespace opreg::tables
