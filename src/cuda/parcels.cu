#include "cuda/launch.cuh"
#include "cuda/parcels.h"

namespace seqkern::cuda {
namespace {

__global__ void deliver_kernel(const __grid_constant__ Parcel parcel, uint32_t* destination) {
  destination[threadIdx.x] = parcel.words[threadIdx.x];
}

}  // namespace

void send_parcel(const Queue& queue, const Parcel& parcel, int words, void* destination) {
  launch(queue, deliver_kernel, {1, words}, parcel, static_cast<uint32_t*>(destination));
}

}  // namespace seqkern::cuda
