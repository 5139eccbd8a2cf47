#include "cuda/attention/hopper/forward/paged_walk.cuh"

namespace seqkern::cuda::hopper::forward {

template void launch_paged<Float16>(const Queue&, int, Features, const PagedParameters&);

}  // namespace seqkern::cuda::hopper::forward
