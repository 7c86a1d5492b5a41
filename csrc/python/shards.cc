// Lookups in a host's sharded tables. opreg/torch/_distributed/lookups.py carries their messages.
#include <optional>

#include "kernels/embeddings/routes.h"
#include "python/lookup_reader.h"

namespace opreg::python {
namespace {

using lookup::Placement;
using lookup::Route;

// A vector in memory that an earlier step has already faulted in.
Tensor recycled(DType dtype, int64_t count) {
  const Shape shape = {count};
  const auto block = recycled_block(shape.checked_size() * element_size(dtype));
  return Tensor::borrow({dtype, {}, shape}, block.get(), block, true);
}

// Lookups that share their messages. Messages and replies are laid out by owner, this rank last,
// and within an owner by lookup.
class Routes {
 public:
  Routes(const Host& host, int64_t rank, int64_t ranks)
      : host_(host), reader_(std::in_place, host), rank_(rank), ranks_(ranks) {
    OPREG_CHECK(0 <= rank && rank < ranks, "there is no rank ", rank, " among ", ranks);
  }

  void add(const py::tuple& request, int64_t bag_count, int64_t rows, int64_t first, int64_t width,
           bool wants_counts) {
    const lookup::Bags bags = reader_.value().bags(request, bag_count, rows);
    OPREG_CHECK(bags.entries() < 1 << 30, "a sharded lookup takes fewer than 2^30 ids, got ",
                bags.entries());
    routes_.emplace_back(bags, Placement(ranks_, first, rows), width, wants_counts);
  }

  // Returns the messages and, for each owner, the words of their arrays and the floats of its
  // reply.
  py::tuple write(int threads) {
    OPREG_CHECK(reader_.has_value(), "the messages have been written");
    const int64_t count = routes_.size();
    host_.run(threads, [&] { parallel_tasks(count, [&](int64_t k) { routes_[k].plan(); }); });

    std::vector<std::vector<int64_t>> words(ranks_);
    std::vector<int64_t> floats(ranks_), word_starts(count * ranks_), reply_starts(count * ranks_);
    int64_t word_count = 0;
    for (int64_t turn = 0; turn < ranks_; ++turn) {
      const int64_t owner = turn + 1 == ranks_ ? rank_ : turn + (turn >= rank_);
      for (int64_t k = 0; k < count; ++k) {
        const Route::Words sent = routes_[k].words(owner);
        words[owner].insert(words[owner].end(), {sent.ids, sent.starts, sent.extras});
        word_starts[k * ranks_ + owner] = word_count;
        reply_starts[k * ranks_ + owner] = float_count_;
        word_count += sent.total();
        floats[owner] += routes_[k].reply_floats(owner);
        float_count_ += routes_[k].reply_floats(owner);
      }
    }
    OPREG_CHECK(float_count_ <= UINT32_MAX, "sharded lookups can fetch fewer than 2^32 numbers ",
                "at once, got ", float_count_);

    Tensor messages = recycled(DType::Int32, word_count);
    std::vector<int32_t*> starts;
    for (const int64_t start : word_starts) starts.push_back(messages.data<int32_t>() + start);
    host_.run(threads, [&] {
      parallel_tasks(count, [&](int64_t k) {
        routes_[k].write(&starts[k * ranks_], &reply_starts[k * ranks_]);
      });
    });
    reader_.reset();
    return py::make_tuple(lend_dlpack(messages), words, floats);
  }

  // `results` has (tensor, request) for each lookup, which fills the request's columns.
  void pool(py::handle replies, const py::list& results, int threads) const {
    LookupReader reader(host_);
    const float* floats = all_floats(reader, replies);
    std::vector<lookup::Lookup> lookups;
    for (size_t k = 0; k < routes_.size(); ++k) {
      lookups.push_back(routes_[k].pooling(columns(reader, results[k], routes_[k]), floats));
    }
    host_.run(threads, [&] { lookup::sum_bags(lookups.data(), lookups.size()); });
  }

  // The reverse of `pool`, for gradients.
  void spread(py::handle replies, const py::list& grads, float scale, int threads) const {
    LookupReader reader(host_);
    float* floats = all_floats(reader, replies);
    std::vector<Rows> rows;
    for (size_t k = 0; k < routes_.size(); ++k) {
      rows.push_back(columns(reader, grads[k], routes_[k]));
    }
    host_.run(threads, [&] {
      parallel_tasks(rows.size(), [&](int64_t k) { routes_[k].spread(floats, rows[k], scale); });
    });
  }

 private:
  float* all_floats(LookupReader& reader, py::handle replies) const {
    int64_t count = 0;
    const Rows all = reader.rows(replies, "the replies", DType::Float32, count);
    OPREG_CHECK(!reader_ && count == 1 && all.width == float_count_, "expected ", float_count_,
                " floats in reply to the messages");
    return static_cast<float*>(all.data);
  }

  static Rows columns(LookupReader& reader, py::handle given, const Route& route) {
    const auto [tensor, request] = given.cast<std::pair<py::handle, py::tuple>>();
    int64_t count = 0;
    const Rows all = reader.rows(tensor, "a result", DType::Float32, count);
    OPREG_CHECK(count == route.bag_count(), "expected ", route.bag_count(), " rows, got ", count);
    return reader.columns(all, request, route.width());
  }

  const Host& host_;
  std::optional<LookupReader> reader_;  // It keeps the requests until the messages are written.
  int64_t rank_, ranks_, float_count_ = 0;
  std::vector<Route> routes_;
};

// Each lookup is (table, request, result).
void look_up_each(const Host& host, const py::list& given, int threads) {
  LookupReader reader(host);
  std::vector<lookup::Lookup> lookups;
  for (const py::handle each : given) {
    const auto [tensor, request, result] =
        each.cast<std::tuple<py::handle, py::tuple, py::handle>>();
    int64_t count = 0, table_rows = 0;
    const Rows sums = reader.rows(result, "a result", DType::Float32, count);
    const Rows table = reader.table(tensor, table_rows);
    lookups.push_back({reader.columns(sums, request, table.width), table,
                       reader.bags(request, count, table_rows)});
  }
  host.run(threads, [&] { lookup::sum_bags(lookups.data(), lookups.size()); });
}

// The rank that holds each id.
py::capsule owners(const Host& host, py::handle given, int64_t ranks, int64_t first, int64_t rows) {
  OPREG_CHECK(ranks > 0, "there must be a rank");
  const Foreign tensor = host.read(given);
  const Indices ids = tensor.as_indices("ids");
  const Placement place(ranks, first, rows);
  Tensor found = recycled(DType::Int32, ids.size);
  int32_t* to = found.data<int32_t>();
  for (int64_t i = 0; i < ids.size; ++i) to[i] = static_cast<int32_t>(place(ids[i]).owner);
  return lend_dlpack(found);
}

}  // namespace

void bind_shards(py::module_& module, py::class_<Host>& host) {
  py::class_<Routes>(module, "Routes")
      .def(py::init<const Host&, int64_t, int64_t>(), py::keep_alive<1, 2>())
      .def("add", &Routes::add)
      .def("write", &Routes::write)
      .def("pool", &Routes::pool)
      .def("spread", &Routes::spread);
  host.def("look_up_each", look_up_each).def("owners", owners);
  module.def("recycled_words",
             [](int64_t count) { return lend_dlpack(recycled(DType::Int32, count)); });
}

}  // namespace opreg::python
