#pragma once

#include "cuda/softmax/staging.cuh"

namespace seqkern::cuda::softmax {

// These pass a NaN on.
template <class Real>
__device__ __forceinline__ Real larger(Real a, Real b) {
  return a > b || a != a ? a : b;
}

template <class Real>
__device__ __forceinline__ Real smaller(Real a, Real b) {
  return a < b || a != a ? a : b;
}

template <class Real>
__device__ __forceinline__ Real logistic(Real v) {
  return 1 / (1 + exp(-v));
}

template <class Real>
__device__ __forceinline__ Real softplus(Real v) {
  return larger<Real>(v, 0) + log1p(exp(-fabs(v)));
}

// The functions whose code is too long to repeat for each element of a vector.
template <class Real>
__device__ __forceinline__ Real long_function(PostOp::Kind kind, Real v, Real a, Real b) {
  constexpr Real kRootOfHalf = 0.7071067811865476;
  constexpr Real kRootOf8OverPi = 1.5957691216057308;
  switch (kind) {
    case PostOp::kDiv: return v / a;
    case PostOp::kElu: return v > 0 ? v : a * expm1(v);
    case PostOp::kPow: return a * pow(v, b);
    case PostOp::kSwish: return v * logistic(a * v);
    case PostOp::kSoftRelu: return softplus(a * v) / a;
    case PostOp::kMish: return v * tanh(softplus(v));
    case PostOp::kGeluTanh: return v * logistic(kRootOf8OverPi * v * (1 + Real(0.044715) * v * v));
    case PostOp::kGeluErf: return v / 2 * erfc(-v * kRootOfHalf);
    case PostOp::kLogistic: return logistic(v);
    case PostOp::kTanh: return tanh(v);
    case PostOp::kExp: return exp(v);
    case PostOp::kLog: return log(v);
    default: return sqrt(v);
  }
}

// Where a post-op has no operand, `operand` is filled with a.
template <class F, class Real>
__device__ __forceinline__ void apply_post_op(PostOp::Kind kind, Real a, Real b, typename F::Values& values,
                                              typename F::Values operand) {
  const auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < F::kWidth; ++i) values[i] = function(values[i], operand[i]);
  };
  const auto hard_sigmoid = [&](Real v) { return smaller<Real>(larger<Real>(a * v + b, 0), 1); };
  switch (kind) {
    case PostOp::kSum: return each([&](Real v, Real old) { return v + a * old; });
    case PostOp::kAdd: return each([](Real v, Real w) { return v + w; });
    case PostOp::kSub: return each([](Real v, Real w) { return v - w; });
    case PostOp::kMul: return each([](Real v, Real w) { return v * w; });
    case PostOp::kMax: return each([](Real v, Real w) { return larger(v, w); });
    case PostOp::kMin: return each([](Real v, Real w) { return smaller(v, w); });
    case PostOp::kGe: return each([](Real v, Real w) { return v >= w; });
    case PostOp::kGt: return each([](Real v, Real w) { return v > w; });
    case PostOp::kLe: return each([](Real v, Real w) { return v <= w; });
    case PostOp::kLt: return each([](Real v, Real w) { return v < w; });
    case PostOp::kEq: return each([](Real v, Real w) { return v == w; });
    case PostOp::kNe: return each([](Real v, Real w) { return v != w; });
    case PostOp::kRelu: return each([&](Real v, Real) { return v > 0 ? v : a * v; });
    case PostOp::kLinear: return each([&](Real v, Real) { return a * v + b; });
    case PostOp::kClip: return each([&](Real v, Real) { return smaller(larger(v, a), b); });
    case PostOp::kHardSigmoid: return each([&](Real v, Real) { return hard_sigmoid(v); });
    case PostOp::kHardSwish: return each([&](Real v, Real) { return v * hard_sigmoid(v); });
    case PostOp::kSquare: return each([](Real v, Real) { return v * v; });
    case PostOp::kAbs: return each([](Real v, Real) { return fabs(v); });
    case PostOp::kRound: return each([](Real v, Real) { return rint(v); });
    default: break;
  }
    // Registers cannot be indexed, so the elements take turns at the front.
#pragma unroll 1
  for (int turn = 0; turn < F::kWidth; ++turn) {
    const Real result = long_function(kind, values[0], operand[0], b);
    for (int i = 1; i < F::kWidth; ++i) values[i - 1] = values[i], operand[i - 1] = operand[i];
    values[F::kWidth - 1] = result;
  }
}

// Works in place on the thread's widened slots, one post-op at a time, so that each is set up once.
template <class F>
__device__ __forceinline__ void apply_post_ops(const SoftmaxProblem& problem, const Share<F>& share,
                                               const Staged<F>& slots, const Output<F>& output) {
#pragma unroll 1
  for (int index = 0; index < problem.post_op_count; ++index) {
    const SoftmaxPostOp& op = problem.post_ops[index];
    const bool is_sum = op.kind == PostOp::kSum;
    const void* data = is_sum ? problem.result : op.operand;
    const DType type = is_sum ? problem.result_type : op.dtype;
    const int64_t stride = is_sum       ? share.stride().result
                           : F::kAcross ? op.row_strides[problem.geometry.row_rank - 1]
                                        : op.axis_stride;
    int64_t offset = op.operand ? share.start(op) : 0;
    const auto a = static_cast<typename F::Real>(op.alpha);
    const auto b = static_cast<typename F::Real>(op.beta);
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step, offset += share.advance(op)) {
      const auto operand =
          data ? F::gather(data, type, is_sum ? output.offset(step) : offset, stride, share.live(step))
               : F::filled(a);
      auto values = slots.widened(step);
      apply_post_op<F>(op.kind, a, b, values, operand);
      slots.widened(step) = values;
    }
  }
}

}  // namespace seqkern::cuda::softmax
