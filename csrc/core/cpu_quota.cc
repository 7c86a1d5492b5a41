#include "core/cpu_quota.h"

#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

#include "core/platform.h"

namespace opreg {
namespace {

bool lists_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

// Each line is "id:controllers:path", and that of v2 has no controllers.
std::optional<std::string> own_group(const std::string& root, bool v2) {
  std::ifstream groups(root + "/proc/self/cgroup");
  std::string id, controllers, path;
  while (getline(groups, id, ':') && getline(groups, controllers, ':') && getline(groups, path)) {
    if (v2 ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return {};
}

// mountinfo writes white space and backslashes in octal, as in "\040". systemd's names have both.
std::string unescaped(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != std::string::npos; ++at) {
    path.replace(at, 4, 1, static_cast<char>(strtol(path.substr(at + 1, 3).c_str(), nullptr, 8)));
  }
  return path;
}

// No quota is written as "max" in v2, and as -1 in v1.
std::optional<int64_t> quota_in(const std::string& folder, bool v2) {
  int64_t quota = 0, period = 0;
  if (v2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return {};
  return ceil_div(quota, period);
}

}  // namespace

std::optional<int64_t> cpu_quota(const std::string& root) {
  std::optional<int64_t> least;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; getline(mounts, line);) {
    // id parent device top folder options [tag...] - type source super-options
    std::istringstream words(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool v2 = type == "cgroup2";
    if (!v2 && !(type == "cgroup" && lists_cpu(fields.back()))) continue;

    // A container mounts only the part of the hierarchy from its own group down.
    const std::string top = fields[3] == "/" ? "" : unescaped(fields[3]);
    const std::optional<std::string> group = own_group(root, v2);
    if (!group || (*group + "/").rfind(top + "/", 0) != 0) continue;
    for (std::string below = group->substr(top.size());; below.resize(below.rfind('/'))) {
      const std::optional<int64_t> quota = quota_in(root + unescaped(fields[4]) + below, v2);
      if (quota && (!least || *quota < *least)) least = quota;
      if (below.empty()) break;
    }
  }
  return least;
}

}  // namespace opreg
