// Operators that work on the workspace itself: control flow, and those written in Python.
#pragma once

namespace opreg {

// Made once for each use of the operator, by the factory given to `Schema::procedure`. The
// executor checks that the inputs exist and creates the outputs' blobs; reading and writing them
// is up to `run`.
class Procedure {
 public:
  virtual ~Procedure() = default;
  virtual void run() = 0;
};

}  // namespace opreg
