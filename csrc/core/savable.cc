#include "core/savable.h"

namespace opreg {

std::map<std::string, ObjectLoader>& object_loaders() {
  static auto* loaders = new std::map<std::string, ObjectLoader>;
  return *loaders;
}

}  // namespace opreg
