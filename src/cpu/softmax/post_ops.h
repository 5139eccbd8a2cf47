// Softmax's post-ops, each as one sweep over a tile that is in the cache.
#pragma once

#include "backend/softmax_problem.h"
#include "cpu/softmax/functions.h"
#include "cpu/softmax/sweep.h"

namespace seqkern::cpu::SEQKERN_ISA {

// A kSum takes the old result as its operand.
template <class Real>
void apply_binary(const SoftmaxPostOp& post_op, const Tile& tile, Matrix<Real> values, Matrix<Real> operand) {
  using V = Vec<Real>;
  const auto apply = [&](auto combine) {
    change_values(tile, values,
                  [=](V v, int64_t line, int64_t index) { return combine(v, load(operand[line] + index)); });
  };
  const auto compare = [&](auto holds) {
    apply([=](V v, V w) { return holds(v, w) ? splat(Real{1}) : V{}; });
  };
  switch (post_op.kind) {
    case PostOp::kSum: return apply([a = static_cast<Real>(post_op.alpha)](V v, V w) { return v + a * w; });
    case PostOp::kAdd: return apply([](V v, V w) { return v + w; });
    case PostOp::kSub: return apply([](V v, V w) { return v - w; });
    case PostOp::kMul: return apply([](V v, V w) { return v * w; });
    case PostOp::kDiv: return apply([](V v, V w) { return v / w; });
    case PostOp::kMax: return apply([](V v, V w) { return is_nan(v) ? v : max(v, w); });
    case PostOp::kMin: return apply([](V v, V w) { return is_nan(v) ? v : min(v, w); });
    case PostOp::kGe: return compare([](V v, V w) { return v >= w; });
    case PostOp::kGt: return compare([](V v, V w) { return v > w; });
    case PostOp::kLe: return compare([](V v, V w) { return v <= w; });
    case PostOp::kLt: return compare([](V v, V w) { return v < w; });
    case PostOp::kEq: return compare([](V v, V w) { return v == w; });
    default: return compare([](V v, V w) { return v != w; });
  }
}

template <class Real>
void apply_eltwise(const SoftmaxPostOp& post_op, const Tile& tile, Matrix<Real> values) {
  using V = Vec<Real>;
  const auto a = static_cast<Real>(post_op.alpha);
  const auto b = static_cast<Real>(post_op.beta);
  const auto apply = [&](auto function) {
    change_values(tile, values, [=](V v, int64_t /*line*/, int64_t /*index*/) { return function(v); });
  };
  const auto clip = [](V v, Real low, Real high) { return min(splat(high), max(splat(low), v)); };
  // (1 + tanh(u)) / 2 is logistic(2 u), and this is 2 sqrt(2 / pi).
  constexpr auto kGeluSlope = static_cast<Real>(1.5957691216057308);
  constexpr auto kGeluCubic = static_cast<Real>(0.044715);
  switch (post_op.kind) {
    case PostOp::kRelu: return apply([=](V v) { return v > 0 ? v : a * v; });
    case PostOp::kElu: return apply([=](V v) { return v > 0 ? v : a * exponential_minus_one(v); });
    case PostOp::kLinear: return apply([=](V v) { return a * v + b; });
    case PostOp::kClip: return apply([=](V v) { return clip(v, a, b); });
    case PostOp::kPow: return apply([=](V v) { return a * raised(v, b); });
    case PostOp::kSwish: return apply([=](V v) { return v * logistic(a * v); });
    case PostOp::kSoftRelu: return apply([=](V v) { return soft_plus(a * v) / a; });
    case PostOp::kHardSigmoid: return apply([=](V v) { return clip(a * v + b, 0, 1); });
    case PostOp::kHardSwish: return apply([=](V v) { return v * clip(a * v + b, 0, 1); });
    case PostOp::kMish: return apply([](V v) { return v * hyperbolic_tangent(soft_plus(v)); });
    case PostOp::kGeluTanh:
      return apply([](V v) { return v * logistic(kGeluSlope * (v + kGeluCubic * v * v * v)); });
    case PostOp::kGeluErf: return apply([](V v) { return v * normal_distribution(v); });
    case PostOp::kLogistic: return apply([](V v) { return logistic(v); });
    case PostOp::kTanh: return apply([](V v) { return hyperbolic_tangent(v); });
    case PostOp::kExp: return apply([](V v) { return exponential(v); });
    case PostOp::kLog: return apply([](V v) { return logarithm(v); });
    case PostOp::kSqrt: return apply([](V v) { return square_root(v); });
    case PostOp::kSquare: return apply([](V v) { return v * v; });
    case PostOp::kAbs: return apply([](V v) { return absolute(v); });
    default: return apply([](V v) { return round_to_even(v); });
  }
}

}  // namespace seqkern::cpu::SEQKERN_ISA
