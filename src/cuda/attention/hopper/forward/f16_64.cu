#include "cuda/attention/hopper/forward/band_kernels.cuh"

namespace seqkern::cuda::hopper::forward {

template void launch_forward<Float16, 64>(const Queue&, Features, const Parameters&);

}  // namespace seqkern::cuda::hopper::forward
