#include "cuda/longformer/hopper/forward_walk.cuh"

namespace seqkern::cuda::hopper::forward {

template void launch_longformer<Float16>(const Queue&, int, Features, const LongformerParameters&);

}  // namespace seqkern::cuda::hopper::forward
