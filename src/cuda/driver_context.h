// The driver's context that a thread's CUDA calls run in.
#pragma once

#include <cstdint>

namespace seqkern::cuda {

// Makes a device current, and then restores what the thread had. If the caller's context is on that device it
// stays, be it the primary one, a green one or one that the caller created.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  bool has_pushed_ = false;
};

// Inside a DeviceScope. No other context of this process will ever have it.
uint64_t current_context_id();

}  // namespace seqkern::cuda
