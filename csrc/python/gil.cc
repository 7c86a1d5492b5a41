#include "python/gil.h"

#include <pthread.h>

#include <atomic>
#include <utility>

namespace opreg::python {
namespace {

std::atomic<int> threads_working{0};
thread_local bool is_working = false;
thread_local const InterruptCheck* innermost_check = nullptr;

}  // namespace

bool set_working(bool working) {
  if (working != is_working) threads_working += working ? 1 : -1;
  return std::exchange(is_working, working);
}

// A running net asks for the GIL between operators, to check for Ctrl-C, and stops there.
void make_forks_wait_for_work() {
  const auto wait = [] {
    while (threads_working > 0 && PyGILState_Check()) usleep(100);
  };
  pthread_atfork(wait, nullptr, [] { threads_working = is_working; });
}

void check_interrupt() {
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
  for (const InterruptCheck* each = innermost_check; each; each = each->outer) {
    if (!each->check.is_none()) each->check();
  }
}

InterruptCheck::InterruptCheck(pybind11::handle function)
    : check(function), outer(std::exchange(innermost_check, this)) {}

InterruptCheck::~InterruptCheck() { innermost_check = outer; }

}  // namespace opreg::python
