#include "cuda/longformer/hopper/backward_walk.cuh"

namespace seqkern::cuda::hopper::backward {

template void launch_longformer<BFloat16>(const Queue&, const LongformerArguments&);

}  // namespace seqkern::cuda::hopper::backward
