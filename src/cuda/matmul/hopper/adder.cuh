// The epilogue that adds its sums to an f32 matrix, under one scale.
#pragma once

#include "cuda/matmul/hopper/backlog.cuh"
#include "cuda/matmul/hopper/panels.cuh"
#include "cuda/matmul/product.cuh"

namespace seqkern::cuda::matmul::hopper {

template <int kWidth>
class Adder {
  // The copy engine leaves out what lies beyond out.
  __device__ __forceinline__ auto sender() {
    return [this](const float* sums) {
      const Panel& panel = panels_.fill<float>([&](int index) {
        return float2{sums[index] * scale_, sums[index + 1] * scale_};
      });
      Panels::store(panel, out_, row_, column_, {}, adds_);
      column_ += kPanelColumns<float>;
    };
  }

 public:
  __device__ __forceinline__ Adder(const Parameters& parameters, Panels panels, int first_row,
                                   NoOptions /*none*/)
      : out_(parameters.out),
        panels_(panels),
        first_row_(first_row),
        scale_(scale_at(parameters.product.out, 0)),
        adds_(*parameters.keeps_out != 0) {}

  __device__ __forceinline__ void begin(const Tile& /*tile*/) const {}
  __device__ __forceinline__ void during(int step, int group) { backlog_.during(step, group, sender()); }

  __device__ __forceinline__ void write(float (&sums)[kWidth / 2], const Tile& tile) {
    backlog_.empty(sender());
    row_ = tile.m + first_row_;
    column_ = tile.n;
    backlog_.take(sums, sender());
  }

  __device__ __forceinline__ void finish() {
    backlog_.empty(sender());
    Panels::finish();
  }

 private:
  const TensorBoxes& out_;
  Panels panels_;
  int first_row_;
  float scale_;
  bool adds_;
  Backlog<kPanelColumns<float> / 2> backlog_;
  int row_;  // These two are of the next panel.
  int column_;
};

}  // namespace seqkern::cuda::matmul::hopper
