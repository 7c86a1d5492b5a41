// A lookup in a table that is sharded over ranks, as the rank that makes it sees it.
//
// It asks each owner for some vectors, and pools those that come back. They are the rows of the
// distinct ids, unless it takes fewer bytes for every owner to sum its part of every bag.
#pragma once

#include <vector>

#include "kernels/embeddings/lookup.h"
#include "kernels/embeddings/placement.h"

namespace opreg::lookup {

class Route {
 public:
  // The lengths of the three arrays that one owner is sent, in 32-bit words.
  struct Words {
    int64_t ids;     // Its rows, which take two words each unless the placement is narrow.
    int64_t starts;  // Of the bags, if it is to sum them.
    int64_t extras;  // Beside bags, the ids' weights if any. Otherwise their counts, if wanted.

    int64_t total() const { return ids + starts + extras; }
  };

  // `bags` has float weights and fewer than 2^30 ids, and is read until `write` returns.
  Route(const Bags& bags, const Placement& placement, int64_t width, bool wants_counts)
      : bags_(bags), placement_(placement), width_(width), wants_counts_(wants_counts) {}

  void plan();
  Words words(int64_t owner) const;
  int64_t reply_floats(int64_t owner) const;

  // Both have an element for each owner: where its arrays go, and where its vectors will start
  // among all the floats that come back, of which there are fewer than 2^32.
  void write(int32_t* const* messages, const int64_t* reply_starts);

  Lookup pooling(const Rows& result, const float* replies) const;
  // Writes the gradient of each vector, times `scale`, in the vector's place.
  void spread(float* replies, const Rows& result_grad, float scale) const;

  int64_t bag_count() const { return bags_.count; }
  int64_t width() const { return width_; }

 private:
  int64_t id_words() const { return placement_.is_narrow() ? 1 : 2; }
  void find_distinct(int64_t count);
  void write_distinct(int32_t* const* messages, const int64_t* reply_starts);
  template <class Id>
  void write_parts(int32_t* const* messages) const;
  void expect_parts(const int64_t* reply_starts);

  Bags bags_;  // After `write`, of the vectors, by where each starts among the floats.
  Placement placement_;
  int64_t width_;
  bool wants_counts_, by_parts_ = false;
  std::vector<int64_t> id_counts_, distinct_, offsets_, places_;
  std::vector<uint32_t> groups_;  // Which of the distinct ids each entry is.
  std::vector<float> weights_;
};

}  // namespace opreg::lookup
