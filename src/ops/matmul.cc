// Matmul, forward and backward: its checks, and the products that a call runs.
#include "seqkern/matmul.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/checks.h"
#include "ops/matmul_pieces.h"
#include "ops/matmul_planner.h"
#include "ops/plan.h"

namespace seqkern {
namespace {

Dims result_shape(const Checker& check, const Dims& x, const Dims& y, const MatmulOptions& options) {
  check.value(x.rank() > 0, "x is a scalar, expected rank 1 or more");
  check.value(y.rank() > 0, "y is a scalar, expected rank 1 or more");
  const bool has_rows = x.rank() > 1;
  const bool has_columns = y.rank() > 1;
  const int x_batches = std::max(x.rank() - 2, 0);
  const int y_batches = std::max(y.rank() - 2, 0);
  const int x_inner = x_batches + (has_rows && !options.trans_x ? 1 : 0);
  const int y_inner = y_batches + (has_columns && options.trans_y ? 1 : 0);
  check.value(x[x_inner] == y[y_inner], "x has shape ", x, " and y ", y,
              ", expected equal inner sizes, but dimension ", x_inner, " of x is ", x[x_inner],
              " and dimension ", y_inner, " of y is ", y[y_inner]);

  std::array<int64_t, kMaxRank> shape{};
  const int batches = std::max(x_batches, y_batches);
  for (int axis = 0; axis < batches; ++axis) {
    const int x_axis = axis - batches + x_batches;
    const int y_axis = axis - batches + y_batches;
    const int64_t left = x_axis < 0 ? 1 : x[x_axis];
    const int64_t right = y_axis < 0 ? 1 : y[y_axis];
    check.value(left == right || left == 1 || right == 1, "x has shape ", x, " and y ", y,
                ", expected batch sizes that broadcast, but dimension ", x_axis, " of x is ", left,
                " and dimension ", y_axis, " of y is ", right);
    shape[axis] = left == 1 ? right : left;
  }
  size_t rank = batches;
  if (has_rows) shape[rank++] = x[x_batches + (options.trans_x ? 1 : 0)];
  if (has_columns) shape[rank++] = y[y_batches + (options.trans_y ? 0 : 1)];
  return Dims(std::span(shape.data(), rank));
}

bool is_byte(DType dtype) { return dtype == DType::kI8 || dtype == DType::kU8; }

void check_operand_types(const Checker& check, const Layout& x, const Layout& y) {
  const bool is_quantised = is_byte(x.dtype) && is_byte(y.dtype);
  check.type(is_quantised || (is_floating(x.dtype) && x.dtype == y.dtype), "x has type ", x.dtype, " and y ",
             y.dtype, ", expected one floating type for both, or int8 or uint8 for each");
}

void check_result_type(const Checker& check, DType operands, DType result) {
  const auto require = [&](std::initializer_list<DType> allowed, const char* expected) {
    check.type(std::ranges::count(allowed, result) > 0, "the result has type ", result, ", expected ",
               expected, " for an x of type ", operands);
  };
  if (!is_floating(operands)) {
    require({DType::kF32, DType::kBF16, DType::kF16, DType::kI8, DType::kU8, DType::kI32},
            "float32, bfloat16, float16, int8, uint8 or int32");
  } else {
    require({operands, accumulator_of(operands)},
            size_of(operands) == 2 ? "the same or float32" : "the same");
  }
}

void check_type_or_wider(const Checker& check, const char* name, const Layout& found, DType dtype,
                         const char* why) {
  check.type(found.dtype == dtype || found.dtype == accumulator_of(dtype), name, " has type ", found.dtype,
             ", expected ", dtype, ", ", why, size_of(dtype) == 2 ? ", or float32" : "");
}

int64_t last_size(const Layout& result) { return result.rank() > 0 ? result.size(result.rank() - 1) : 1; }

void check_one_or_each(const Checker& check, const char* name, const Layout& values, int64_t columns,
                       const char* owner) {
  check.value(values.rank() == 0 || values.shape == Dims{1} || values.shape == Dims{columns}, name,
              " has shape ", values.shape, ", expected one value or ", Dims{columns}, ", one per column of ",
              owner);
}

void check_scale(const Checker& check, const std::optional<ConstTensor>& scales, double scale,
                 const Layout& result) {
  check_scale_range(check, scale, result.dtype);
  check.value(result.dtype != DType::kI32 || (scale == 1 && !scales),
              "a scale is given for an int32 result, expected none: that result is the exact sum");
  if (!scales) return;
  check.value(scale == 1, "scale is given as a number and as a vector, expected one of them");
  check_floating(check, "scale", *scales);
  check_one_or_each(check, "scale", *scales, last_size(result), "the result");
}

void check_bias(const Checker& check, const Layout& bias, const Layout& result) {
  check.value(result.dtype != DType::kI32,
              "a bias is given for an int32 result, expected none: that result is the exact sum");
  check_floating(check, "bias", bias);
  check_one_or_each(check, "bias", bias, last_size(result), "the result");
}

// `dtype` is that of the tensor that the zero point belongs to.
void check_zero_point(const Checker& check, const char* name, int64_t value, DType dtype) {
  if (value == 0) return;
  check.value(!is_floating(dtype), name, " is ", value, ", expected 0 for the floating type ", dtype);
  const int64_t count = int64_t{1} << 8 * size_of(dtype);
  const int64_t lowest = dtype == DType::kU8 ? 0 : -count / 2;
  check.value(value >= lowest && value < lowest + count, name, " is ", value, ", expected ", lowest, " to ",
              lowest + count - 1, ", the range of ", dtype);
}

void check_zero_points(const Checker& check, const MatmulTensors& tensors, const MatmulOptions& options) {
  const DType y_dtype = tensors.y.dtype;
  check_zero_point(check, "x_zero_point", options.x_zero_point, tensors.x.dtype);
  check_zero_point(check, "y_zero_point", options.y_zero_point, y_dtype);
  check_zero_point(check, "out_zero_point", options.out_zero_point, tensors.out.dtype);
  if (!tensors.y_zero_point) return;
  const Layout& values = *tensors.y_zero_point;
  check.value(options.y_zero_point == 0,
              "y_zero_point is given as a number and as a vector, expected one of them");
  check.value(is_byte(y_dtype), "y_zero_point is a vector, expected 0 for the floating type ", y_dtype);
  check.type(is_integer(values.dtype), "y_zero_point has type ", values.dtype, ", expected an integer type");
  if (values.device != Device{}) check_dtype(check, "y_zero_point", values, y_dtype, "as y, on a device");
  check_one_or_each(check, "y_zero_point", values, tensors.y.rank() > 1 ? last_size(tensors.out) : 1, "y");
}

}  // namespace

// The products of a call: the result, or the gradients of x, y and the bias.
using Products = std::array<std::optional<MatmulProblem>, 3>;
constexpr size_t kBiasGradient = 2;

// They run one after the other, in one workspace. The name is that of the last one's kernel.
template <>
struct Kernel<Products> {
  const char* name;
  size_t workspace_size;
  std::array<MatmulKernels, 3> parts;
};

template <ProductRole kRole>
struct MatmulOperator : OperatorDefaults<Products> {
  static bool is_empty(const Products& products) {
    return !products[0] && !products[1] && !products[kBiasGradient];
  }

  static void check_values(const Checker& check, const Products& products, Device /*device*/) {
    for (const std::optional<MatmulProblem>& product : products) {
      if (!product) continue;
      const VectorView& zero_points = product->zero_points.of_columns;
      if (zero_points.on_host && zero_points.dtype != product->y_dtype) {
        for (int64_t index = 0; index < count_zero_points(*product); ++index)
          check_zero_point(check, "y_zero_point", zero_points.integer(index), product->y_dtype);
      }
      // A finite f64 scale must not become infinite on its way to f32.
      if (!product->scales.on_host || product->scales.dtype != DType::kF64) continue;
      for (int64_t index = 0; index < count_scales(*product); ++index) {
        const double scale = product->scales.real(index);
        if (std::isfinite(scale)) check_scale_range(check, scale, product->out_dtype);
      }
    }
  }

  static Kernel<Products> select(const Backend& backend, const Products& products) {
    Kernel<Products> kernel{};
    for (size_t part = 0; part < products.size(); ++part) {
      const std::optional<MatmulProblem>& product = products[part];
      if (!product) continue;
      kernel.parts[part] = MatmulKernels(backend, *product, kRole);
      kernel.name = kernel.parts[part].name();
      const size_t for_one = part == kBiasGradient ? kWorkspaceAlignment : 0;
      kernel.workspace_size = std::max(kernel.workspace_size, for_one + kernel.parts[part].workspace_size());
    }
    return kernel;
  }

  static void launch(const Checker& check, Arguments arguments, const Backend& backend,
                     const Kernel<Products>& kernel, const Products& products, std::byte* workspace) {
    for (size_t part = 0; part < products.size(); ++part) {
      const std::optional<MatmulProblem>& product = products[part];
      if (!product) continue;
      trace(check, arguments, kernel.parts[part].name());
      if (part != kBiasGradient) {
        kernel.parts[part].run(backend, *product, workspace);
        continue;
      }
      MatmulProblem summing = *product;
      summing.x = workspace;
      backend.fill({workspace, summing.x_dtype, {1}}, 1);
      kernel.parts[part].run(backend, summing, workspace + kWorkspaceAlignment);
    }
  }
};

template <>
struct Operator<MatmulTensors> : MatmulOperator<ProductRole::kResult> {
  static constexpr Checker kCheck{"matmul"};

  static auto arguments(const MatmulTensors& tensors) {
    return std::to_array<Argument>({{"x", Argument::kInput, tensors.x},
                                    {"y", Argument::kInput, tensors.y},
                                    {"scale", Argument::kSmallInput, tensors.scale},
                                    {"bias", Argument::kSmallInput, tensors.bias},
                                    {"y_zero_point", Argument::kSmallInput, tensors.y_zero_point},
                                    {"out", Argument::kOutput, tensors.out}});
  }

  static void check(const MatmulTensors& tensors, const MatmulOptions& options) {
    check_operand_types(kCheck, tensors.x, tensors.y);
    check_shape(kCheck, "out", tensors.out, result_shape(kCheck, tensors.x.shape, tensors.y.shape, options),
                "that of the product");
    check_result_type(kCheck, tensors.x.dtype, tensors.out.dtype);
    check_scale(kCheck, tensors.scale, options.scale, tensors.out);
    if (tensors.bias) check_bias(kCheck, *tensors.bias, tensors.out);
    check_zero_points(kCheck, tensors, options);
  }

  static Products reduce(const MatmulTensors& tensors, const MatmulOptions& options) {
    return {plan_matmul(tensors, options)};
  }
};

template <>
struct Operator<MatmulBackwardTensors> : MatmulOperator<ProductRole::kGradient> {
  static constexpr Checker kCheck{"matmul_backward"};

  static auto arguments(const MatmulBackwardTensors& tensors) {
    return std::to_array<Argument>({{"dout", Argument::kInput, tensors.dout},
                                    {"x", Argument::kInput, tensors.x},
                                    {"y", Argument::kInput, tensors.y},
                                    {"scale", Argument::kSmallInput, tensors.scale},
                                    {"dx", Argument::kOutput, tensors.dx},
                                    {"dy", Argument::kOutput, tensors.dy},
                                    {"dbias", Argument::kOutput, tensors.dbias}});
  }

  static void check(const MatmulBackwardTensors& tensors, const MatmulOptions& options) {
    check_floating(kCheck, "x", tensors.x);
    check_dtype(kCheck, "y", tensors.y, tensors.x.dtype, "as x");
    check_type_or_wider(kCheck, "dout", tensors.dout, tensors.x.dtype, "as x");
    check_shape(kCheck, "dout", tensors.dout, result_shape(kCheck, tensors.x.shape, tensors.y.shape, options),
                "that of the product");
    check_scale(kCheck, tensors.scale, options.scale, tensors.dout);
    check_gradient(kCheck, "dx", tensors.dx, tensors.x);
    check_gradient(kCheck, "dy", tensors.dy, tensors.y);
    check_zero_point(kCheck, "x_zero_point", options.x_zero_point, tensors.x.dtype);
    check_zero_point(kCheck, "y_zero_point", options.y_zero_point, tensors.y.dtype);
    check_zero_point(kCheck, "out_zero_point", options.out_zero_point, tensors.dout.dtype);
    if (!tensors.dbias) return;
    check_shape(kCheck, "dbias", *tensors.dbias, Dims{last_size(tensors.dout)}, "one per column of dout");
    check_type_or_wider(kCheck, "dbias", *tensors.dbias, tensors.dout.dtype, "as dout");
  }

  static Products reduce(const MatmulBackwardTensors& tensors, const MatmulOptions& options) {
    return {plan_dx(tensors, options), plan_dy(tensors, options), plan_dbias(tensors)};
  }
};

template class SEQKERN_API Plan<MatmulTensors, MatmulOptions>;
template class SEQKERN_API Plan<MatmulBackwardTensors, MatmulOptions>;

Dims matmul_shape(const Dims& x, const Dims& y, const MatmulOptions& options) {
  return result_shape(Operator<MatmulTensors>::kCheck, x, y, options);
}

void matmul(const Context& context, const MatmulTensors& tensors, const MatmulOptions& options) {
  run_once(context.backend(), tensors, options);
}

void matmul_backward(const Context& context, const MatmulBackwardTensors& tensors,
                     const MatmulOptions& options) {
  run_once(context.backend(), tensors, options);
}

}  // namespace seqkern
