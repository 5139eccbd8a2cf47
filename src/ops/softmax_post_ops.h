// The names, defaults and checks of softmax's post-ops.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "core/checker.h"
#include "seqkern/softmax.h"

namespace seqkern {

struct PostOpForm {
  std::string_view name;
  int parameters = 0;  // How many of alpha and beta it reads. Without a default they must be given.
  std::optional<double> alpha = {};
  std::optional<double> beta = {};
};

// In the order of PostOp::Kind.
inline constexpr auto kPostOpForms = std::to_array<PostOpForm>({
    {"sum", 1, 1},
    {"add"},
    {"sub"},
    {"mul"},
    {"div"},
    {"max"},
    {"min"},
    {"ge"},
    {"gt"},
    {"le"},
    {"lt"},
    {"eq"},
    {"ne"},
    {"relu", 1, 0},
    {"elu", 1, 1},
    {"linear", 2, 1, 0},
    {"clip", 2},
    {"pow", 2},
    {"swish", 1, 1},
    {"soft_relu", 1, 1},
    {"hardsigmoid", 2, 1.0 / 6, 0.5},
    {"hardswish", 2, 1.0 / 6, 0.5},
    {"mish"},
    {"gelu_tanh"},
    {"gelu_erf"},
    {"logistic"},
    {"tanh"},
    {"exp"},
    {"log"},
    {"sqrt"},
    {"square"},
    {"abs"},
    {"round"},
});
static_assert(kPostOpForms.size() == PostOp::kRound + 1);

inline bool takes_operand(const PostOp& post_op) { return is_binary(post_op.kind) && !post_op.alpha; }

inline void check_post_op(const Checker& check, size_t index, const PostOp& post_op) {
  check.value(post_op.kind < kPostOpForms.size(), "post-op ", index, " is of the unknown kind ",
              int{post_op.kind}, ", expected one that PostOp::Kind names");
  const PostOpForm& form = kPostOpForms[post_op.kind];
  const auto require = [&](bool holds, const auto&... parts) {
    check.value(holds, "post-op ", index, " (", form.name, ") ", parts...);
  };
  require(form.parameters < 1 || post_op.alpha || form.alpha,
          "has no alpha, expected one: it has no default");
  require(form.parameters < 2 || post_op.beta || form.beta, "has no beta, expected one: it has no default");
  const double alpha = post_op.alpha.value_or(1);
  const double beta = post_op.beta.value_or(1);
  require(post_op.kind != PostOp::kClip || alpha <= beta, "has alpha ", alpha, " and beta ", beta,
          ", expected alpha <= beta");
  require(post_op.kind != PostOp::kSoftRelu || alpha != 0, "has alpha 0, expected a number to divide by");
}

}  // namespace seqkern
