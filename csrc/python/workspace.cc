// Workspaces and nets. Every entry point takes the workspace's lock.
#include <chrono>
#include <thread>
#include <utility>

#include "core/backend.h"
#include "core/convert.h"
#include "core/net.h"
#include "python/bindings.h"

namespace opreg::python {
namespace {

using Lock = std::unique_lock<std::recursive_timed_mutex>;

// The holder of the lock may need the GIL, so nobody waits for the lock while holding the GIL.
Lock lock(Workspace& workspace, bool interruptible = true) {
  Lock held(workspace.mutex(), std::try_to_lock);
  const auto wait = [&] {
    ++workspace.waiting;
    // By the system's clock, since ThreadSanitizer does not see a lock taken by the steady one.
    held.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(50));
    --workspace.waiting;
  };
  while (!held) {
    without_gil(wait, Doing::Nothing);
    if (!held && interruptible) check_interrupt();
  }
  return held;
}

// The nets that this thread is running, innermost first. Each holds its workspace's lock once.
struct Running {
  static inline thread_local const Running* innermost = nullptr;
  Workspace& workspace;
  const Running* const outer = std::exchange(innermost, this);

  ~Running() { innermost = outer; }
};

// Gives up every hold that this thread has on the workspace, and takes them back even after Ctrl-C,
// since the nets touch it as they unwind.
void wait_until(Workspace& workspace, py::handle is_ready) {
  int holds = 0;
  for (const Running* each = Running::innermost; each; each = each->outer) {
    holds += &each->workspace.mutex() == &workspace.mutex();
  }
  for (int i = 0; i < holds; ++i) workspace.mutex().unlock();
  std::exception_ptr error;
  try {
    with_gil([&] {
      while (!py::bool_(is_ready())) check_interrupt();
    });
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  for (int i = 0; i < holds; ++i) lock(workspace, false).release();
  if (error) std::rethrow_exception(error);
}

// Calls a method of Workspace under the lock.
template <class Result, class... Args>
auto locked(Result (*method)(Workspace&, Args...)) {
  return [method](Workspace& workspace, Args... args) {
    const Lock held = lock(workspace);
    return method(workspace, args...);
  };
}

using Name = const std::string&;

void feed_host(Workspace& workspace, Name name, const Tensor& from) {
  Tensor& to = workspace.allocate(name, from.dtype(), from.shape());
  if (from.dtype() == DType::Bool) {  // So that it holds only 0 and 1.
    convert_elements(DType::Bool, to.raw(), DType::UInt8, from.raw(), from.size());
  } else {
    copy_elements(from.dtype(), to.raw(), from.raw(), from.size());
  }
}

void feed(Workspace& workspace, Name name, py::handle array, int number) {
  Tensor from = from_array(array);
  if (number < 0 || !kNumbers.contains(from.dtype())) {
    feed_host(workspace, name, from);
    if (number < 0) return;
    from = workspace.get(name);
  }
  workspace.set(name, to_device(from, numbered_device(number)));
}

py::object allocate(Workspace& workspace, Name name, py::handle like, const Ints& shape) {
  return to_array(workspace.allocate(name, from_array(like).dtype(), shape), true);
}

py::object fetch(Workspace& workspace, Name name) { return to_array(workspace.get(name), false); }
Tensor get(Workspace& workspace, Name name) { return workspace.get(name); }
void set(Workspace& workspace, Name name, const Tensor& tensor) { workspace.set(name, tensor); }
void create(Workspace& workspace, Name name) { workspace.blob(name); }
void erase(Workspace& workspace, Name name) { workspace.erase(name); }
bool contains(Workspace& workspace, Name name) { return workspace.contains(name); }
std::vector<std::string> names(Workspace& workspace) { return workspace.names(); }

std::vector<Ints> shapes(Workspace& workspace, const std::vector<std::string>& names) {
  std::vector<Ints> found;
  for (const std::string& name : names) found.push_back(workspace.get(name).shape().to_vector());
  return found;
}

bool has_value(Workspace& workspace, Name name) {
  return workspace.contains(name) && workspace.blob(name)->tensor.defined();
}

bool is_exposed(Workspace& workspace, Name name) {
  const Tensor& tensor = workspace.get(name);
  return tensor.shared() && tensor.writable();
}

void freeze(Workspace& workspace, Name name, bool frozen) {
  workspace.get(name);
  workspace.blob(name)->frozen = frozen;
}

py::tuple random_state(Workspace& workspace) {
  return py::make_tuple(workspace.random.seed, workspace.random.draws);
}

void set_random_state(Workspace& workspace, uint64_t seed,
                      const std::map<std::string, uint64_t>& draws) {
  workspace.random = {seed, draws, true};
}

void run_once(Workspace& workspace, py::handle spec) {
  Net net(to_net_spec(spec), workspace, true);
  const Running running{workspace};
  try {
    without_gil([&] { net.run(); });
  } catch (const std::exception&) {
    net.discard_unwritten_blobs();
    throw;
  }
}

struct BoundNet {
  std::shared_ptr<Workspace> workspace;
  std::unique_ptr<Net> net;
};

BoundNet create_net(Workspace& workspace, py::handle spec) {
  return {workspace.shared_from_this(), std::make_unique<Net>(to_net_spec(spec), workspace)};
}

// Other threads get their turn between iterations. Unlocking alone would not give it to them,
// since this thread has the lock again long before they wake.
void run_net(BoundNet& bound, int64_t iterations, py::handle check) {
  using namespace std::chrono;
  Workspace& workspace = *bound.workspace;
  OPREG_CHECK(iterations >= 0, "a net cannot run ", iterations, " times");
  std::recursive_timed_mutex& mutex = workspace.mutex();
  const InterruptCheck checking(check);
  without_gil([&] {
    steady_clock::time_point next_pause;
    for (int64_t i = 0; i < iterations; ++i) {
      if (i > 0 && workspace.waiting > 0 && steady_clock::now() > next_pause) {
        std::this_thread::sleep_for(microseconds(100));
        next_pause = steady_clock::now() + milliseconds(2);
      }
      Lock held(mutex, std::try_to_lock);
      if (!held) with_gil([&] { held = lock(workspace); });
      const Running running{workspace};
      bound.net->run();
    }
  });
}

std::vector<double> run_timed(BoundNet& bound) {
  const Lock held = lock(*bound.workspace);
  const Running running{*bound.workspace};
  std::vector<double> seconds;
  without_gil([&] { seconds = bound.net->run_timed(); });
  return seconds;
}

}  // namespace

void bind_workspace(py::module_& module) {
  py::class_<BoundNet>(module, "Net").def("run", run_net).def("run_timed", run_timed);
  py::class_<Workspace, std::shared_ptr<Workspace>>(module, "Workspace")
      .def(py::init<>())
      .def(py::init<std::shared_ptr<Workspace>>())
      .def("feed", locked(feed))
      .def("allocate", locked(allocate))
      .def("fetch", locked(fetch))
      .def("get", locked(get))
      .def("set", locked(set))
      .def("create", locked(create))
      .def("erase", locked(erase))
      .def("contains", locked(contains))
      .def("has_value", locked(has_value))
      .def("is_exposed", locked(is_exposed))
      .def("names", locked(names))
      .def("shapes", locked(shapes))
      .def("freeze", locked(freeze))
      .def("random_state", locked(random_state))
      .def("set_random_state", locked(set_random_state))
      .def("wait_until", wait_until)
      .def("run_once", locked(run_once))
      .def("create_net", locked(create_net));
}

}  // namespace opreg::python
