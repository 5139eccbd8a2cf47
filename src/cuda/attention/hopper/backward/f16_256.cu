#include "cuda/attention/hopper/backward/band_walk.cuh"

namespace seqkern::cuda::hopper::backward {

template void launch_backward<Float16, 256>(const Queue&, Features, const Arguments&);

}  // namespace seqkern::cuda::hopper::backward
