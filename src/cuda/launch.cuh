#pragma once

#include <type_traits>

#include "core/integers.h"
#include "cuda/runtime.h"

namespace seqkern::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

template <class... Parameters>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... arguments) {
  launch_untyped(queue, reinterpret_cast<const void*>(kernel), grid, {&arguments...});
}

}  // namespace seqkern::cuda
