// Objects that a checkpoint can hold.
#pragma once

#include <map>
#include <string>

#include "core/tensor.h"

namespace opreg {

// The fields of a BlobProto. `tensor` may be left undefined.
struct SavedObject {
  std::string type;
  Tensor tensor;
  std::string content;
};

class SavableObject : public Object {
 public:
  virtual SavedObject save() = 0;
};

// Given whatever a file holds under its type, so it checks everything.
using ObjectLoader = std::shared_ptr<Object> (*)(const SavedObject&);

// By `SavedObject::type`. A type adds its own in OPREG_DECLARATIONS.
std::map<std::string, ObjectLoader>& object_loaders();

}  // namespace opreg
