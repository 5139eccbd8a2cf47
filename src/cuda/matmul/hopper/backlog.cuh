// The tensor cores wait while a warp is in its epilogue. So half of a wide tile's sums move to spare
// registers, and leave from there a panel at a time, while the next tile is multiplied.
#pragma once

namespace seqkern::cuda::matmul::hopper {

// Each method may call send(the sums of the next panel), which may overwrite them.
template <int kPanelSums>
class Backlog {
 public:
  // It must be empty.
  template <int kCount, class Send>
  __device__ __forceinline__ void take(float (&sums)[kCount], Send send) {
    constexpr int kSentAtOnce = kCount - kHeld;
#pragma unroll
    for (int first = 0; first < kSentAtOnce; first += kPanelSums) send(sums + first);
#pragma unroll
    for (int index = 0; index < kHeld; ++index) held_[index] = sums[kSentAtOnce + index];
    panels_ = kHeld / kPanelSums;
  }

  // The copy engine has the time of a few steps for each panel.
  template <class Send>
  __device__ __forceinline__ void during(int step, int group, Send send) {
    if (step % 4 == 3 - 2 * group && panels_ > 0) send_one(send);
  }

  template <class Send>
  __device__ __forceinline__ void empty(Send send) {
#pragma unroll 1
    while (panels_ > 0) send_one(send);
  }

 private:
  static constexpr int kHeld = 64;

  // Registers have no index, so the others move up.
  template <class Send>
  __device__ __forceinline__ void send_one(Send send) {
    send(held_);
#pragma unroll
    for (int index = kPanelSums; index < kHeld; ++index) held_[index - kPanelSums] = held_[index];
    --panels_;
  }

  float held_[kHeld];
  int panels_ = 0;
};

}  // namespace seqkern::cuda::matmul::hopper
