// Letting go of the GIL and taking it again, in step with Ctrl-C, `fork` and the interpreter's
// exit.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>

namespace opreg::python {

// Once the interpreter is exiting, CPython ends a thread that asks for the GIL by unwinding it,
// which would run destructors that need the GIL. Such a thread sleeps here instead.
template <class F>
void sleep_if_unwound(const F& take_gil) {
  struct Sleeper {
    bool unwinding = true;
    ~Sleeper() {
      while (unwinding) pause();
    }
  } sleeper;
  take_gil();
  sleeper.unwinding = false;
}

// Says whether this thread is at work without the GIL, and returns what was said before. A fork
// holds the GIL and waits until no thread is, so that its child finds no operator half done and no
// operator's lock held. A thread therefore says `true` only while it has the GIL.
bool set_working(bool working);
void make_forks_wait_for_work();

enum class Doing { Work, Nothing };

template <class F>
void without_gil(const F& work, Doing doing = Doing::Work) {
  set_working(doing == Doing::Work);
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  set_working(false);
  sleep_if_unwound([&] { PyEval_RestoreThread(state); });
  if (error) std::rethrow_exception(error);
}

template <class F>
void with_gil(const F& work) {
  std::exception_ptr error;
  const bool was_working = set_working(false);
  sleep_if_unwound([&] {
    const PyGILState_STATE state = PyGILState_Ensure();
    try {
      work();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    set_working(was_working);
    PyGILState_Release(state);
  });
  if (error) std::rethrow_exception(error);
}

// With the GIL: throws on Ctrl-C, which only the main thread sees, or if the thread's check raises.
void check_interrupt();

// While one lives, `check_interrupt` on this thread also calls `check`, unless that is None.
struct InterruptCheck {
  explicit InterruptCheck(pybind11::handle function);
  ~InterruptCheck();
  InterruptCheck(const InterruptCheck&) = delete;

  const pybind11::handle check;
  const InterruptCheck* const outer;
};

}  // namespace opreg::python
