// Where a tensor's memory is.
#pragma once

#include <cstdint>

namespace opreg {

// Numbered as DeviceTypeProto.
enum class DeviceType : uint8_t { CPU = 0, CUDA = 1 };

struct Device {
  DeviceType type = DeviceType::CPU;
  uint8_t id = 0;

  bool is_cpu() const { return type == DeviceType::CPU; }
  friend bool operator==(Device a, Device b) { return a.type == b.type && a.id == b.id; }
  friend bool operator!=(Device a, Device b) { return !(a == b); }
};

}  // namespace opreg
