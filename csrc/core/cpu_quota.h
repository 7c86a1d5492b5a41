// How much CPU time Linux's control groups allow the process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace opreg {

// The tightest quota of the process's group and of those above it, in cgroup v1 or v2, rounded up
// to whole CPUs. Every path that is read has `root` put before it.
std::optional<int64_t> cpu_quota(const std::string& root = "");

}  // namespace opreg
