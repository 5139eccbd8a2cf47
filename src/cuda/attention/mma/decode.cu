#include "cuda/attention/mma/forward.cuh"
#include "cuda/attention/mma/operands.h"

namespace seqkern::cuda::mma {

void launch_decode(const Queue& queue, const Variant& variant, const ForwardParameters& parameters) {
  const Grid grid{.blocks = parameters.work.blocks(),
                  .threads = variant.threads(),
                  .shared_memory = variant.shared_memory(),
                  .early = queue.device.best_path() == CudaPath::kHopper};
  with_format(variant.format, [&]<Format kFormat>(std::integral_constant<Format, kFormat>) {
    if constexpr (kFormat != Format::kPlain) {
      with_shape<Pass::kDecode, kFormat>(variant.channels, [&]<class Shape>(Shape) {
        launch(queue, forward_kernel<Shape>, grid, parameters);
      });
    }
  });
}

}  // namespace seqkern::cuda::mma
