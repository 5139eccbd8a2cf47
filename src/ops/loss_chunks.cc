#include "ops/loss_chunks.h"

#include <algorithm>

#include "backend/workspace.h"
#include "core/integers.h"
#include "ops/matmul_planner.h"
#include "ops/reduction.h"

namespace seqkern {
namespace {

constexpr size_t kMostWorkspace = 256 << 20;
constexpr int64_t kMostRowBytes = 192 << 20;  // Of all rows together.
constexpr int64_t kMostRows = 2048;

bool is_cpu(const Backend& backend) { return backend.device() == Device{}; }

// Every chunk reads the weight twice and its gradient once, which only many rows repay. On the CPU more than
// these gain less than faulting in their pages costs.
int64_t most_rows(const Backend& backend, int64_t row_bytes) {
  constexpr int64_t kEnoughOnCpu = 512;
  return clamped(kMostRowBytes / row_bytes, 1, is_cpu(backend) ? kEnoughOnCpu : kMostRows);
}

// A slice of a sum should still be in the last cache when it is added to the totals.
int64_t slice_elements(const Backend& backend) { return is_cpu(backend) ? 4 << 20 : 8 << 20; }

// An odd number of steps, so that the rows fall in different sets of a cache.
int64_t pitch_of(int64_t classes) {
  return (ceil_div(classes, LossRowsProblem::kPitchStep) | 1) * LossRowsProblem::kPitchStep;
}

// Of the first `rank` dimensions, merged where they can be.
TokenAxes axes_of(const Layout& layout, int rank) {
  TokenAxes axes;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (layout.size(axis) <= 1) continue;
    const int64_t last = axes.rank - 1;
    if (last >= 0 && layout.strides[axis] == axes.sizes[last] * axes.strides[last]) {
      axes.sizes[last] *= layout.size(axis);
    } else {
      axes.sizes[axes.rank] = layout.size(axis);
      axes.strides[axes.rank++] = layout.strides[axis];
    }
  }
  return axes;
}

// The channels are the last dimension.
RowsView rows_of(const ConstTensor& tensor, const LossRow* table = nullptr) {
  const int last = tensor.rank() - 1;
  return {const_cast<void*>(tensor.data), tensor.dtype, axes_of(tensor, last), tensor.strides[last], table};
}

// Each element is a row.
RowsView column_of(const Tensor& tensor, const LossRow* table = nullptr) {
  return {tensor.data, tensor.dtype, axes_of(tensor, tensor.rank()), 1, table};
}

Tensor matrix(void* data, DType dtype, int64_t rows, int64_t columns, int64_t pitch) {
  return {data, Layout{dtype, {rows, columns}, {pitch, 1}, {}}};
}

Tensor transposed(const Tensor& tensor) { return tensor.permute({1, 0}); }

Tensor slice(Tensor tensor, Range rows) {
  tensor.shape[0] = rows.size();
  if (tensor.data)
    tensor.data =
        static_cast<std::byte*>(tensor.data) + rows.begin * tensor.strides[0] * size_of(tensor.dtype);
  return tensor;
}

void copy_rows(const Backend& backend, const RowCopyProblem& problem) {
  if (problem.rows > 0 && problem.channels > 0) backend.select(problem).run(backend, problem, nullptr);
}

// out = the sum over the chunks of scale * left @ right, in slices of its rows.
struct ChunkSum {
  Tensor left;
  Tensor right;
  Tensor out;
  const void* scale;
  int64_t slice_rows = 0;
  Tensor totals = {};  // In the type of sums. They are `out` if that has the type.

  int64_t count_slices() const { return ceil_div(out.size(0), slice_rows); }
  Range rows_of_slice(int64_t index) const {
    return {index * slice_rows, lesser((index + 1) * slice_rows, out.size(0))};
  }

  // Parts and totals lie in memory as `out` does.
  bool is_by_columns() const { return out.size(1) == 1 || (out.strides[0] == 1 && out.size(0) > 1); }
  Tensor dense(void* data, int64_t rows) const {
    const DType real = accumulator_of(out.dtype);
    return is_by_columns() ? transposed(matrix(data, real, out.size(1), rows, rows))
                           : matrix(data, real, rows, out.size(1), out.size(1));
  }

  MatmulTensors product(int64_t index, void* part) const {
    const Range rows = rows_of_slice(index);
    return {slice(left, rows), right, dense(part, rows.size())};
  }

  RowCopyProblem addition(int64_t index, void* part, bool is_first, bool is_last) const {
    const Range rows = rows_of_slice(index);
    const auto view = [&](const Tensor& some) { return rows_of(is_by_columns() ? transposed(some) : some); };
    return {.rows = is_by_columns() ? out.size(1) : rows.size(),
            .channels = is_by_columns() ? rows.size() : out.size(1),
            .target = view(slice(is_last ? out : totals, rows)),
            .source = view(dense(part, rows.size())),
            .scale = scale,
            .addend = is_first ? RowsView{} : view(slice(totals, rows))};
  }
};

// What the workspace holds, and the steps on it. Without a workspace it is for choosing kernels.
struct Chunk {
  Chunk(const Backend& backend, const LinearLoss& given, int64_t row_count, bool is_one_of_several,
        std::byte* workspace)
      : call(given),
        rows(row_count),
        classes(call.weight.size(0)),
        channels(call.weight.size(1)),
        real(accumulator_of(call.x.dtype)),
        carver(workspace),
        table(carver.take<LossRow>(rows)),
        weights(take(real, rows, 1)),
        losses(take(real, rows, 1)),
        loss_scale(take(real, 1, 1)),
        gradient_scale(take(real, 1, 1)),
        real_ones(take(real, rows, 1)),
        ones(take(call.x.dtype, rows, 1)),
        bias(take(real, call.bias ? 1 : 0, pitch_of(classes))),
        x(take(call.x.dtype, rows, channels)),
        logits(take(real, rows, pitch_of(classes))) {
    logits.shape[1] = classes;
    dlogits =
        matrix(logits.data, x.dtype, rows, classes, logits.strides[0] * size_of(real) / size_of(x.dtype));
    if (call.dweight) sums[0] = {transposed(dlogits), x, *call.dweight, gradient_scale.data};
    if (call.dbias) sums[1] = {transposed(dlogits), ones, as_column(*call.dbias), gradient_scale.data};
    if (call.loss && !has_token_losses())
      sums[2] = {transposed(losses), real_ones, as_column(*call.loss), loss_scale.data};

    int64_t part_elements = call.dx ? rows * channels : 0;
    for (std::optional<ChunkSum>& sum : sums) {
      if (sum && sum->out.empty()) sum.reset();
      if (!sum) continue;
      const int64_t height = sum->out.size(0);
      const int64_t width = sum->out.size(1);
      // Slices are whole tiles, and so all start as aligned as the first.
      sum->slice_rows = lesser(round_up(ceil_div(slice_elements(backend), width), 128), height);
      part_elements = greater(part_elements, sum->slice_rows * width);
      const bool needs_totals = is_one_of_several && sum->out.dtype != real;
      sum->totals = needs_totals ? sum->dense(take(real, height, width).data, height) : sum->out;
      if (needs_totals) totals_size += height * width * size_of(real);
    }
    part = take(real, 1, part_elements).data;
  }

  bool has_token_losses() const { return call.loss && call.options.reduction == Reduction::kNone; }

  MatmulTensors logits_product() const { return {x, call.weight.permute({1, 0}), logits}; }
  Tensor dx_part() const { return matrix(part, real, call.dx ? rows : 0, channels, channels); }
  MatmulTensors dx_product() const { return {dlogits, call.weight, dx_part()}; }

  LossWeightsProblem weighing(Device device, int64_t tokens) const {
    const LossLabels labels = labels_of(call);
    const bool is_mean = call.options.reduction == Reduction::kMean;
    const VectorView dloss = call.dloss ? vector_view(*call.dloss, 1) : VectorView{};
    const bool is_number = call.dloss && call.dloss->device != device;
    return {.real_type = real,
            .rows = rows,
            .listed = nullptr,
            .labels = labels,
            .first_token = 0,
            .divisor = !is_mean                ? 1
                       : labels.values.on_host ? tokens
                                               : 0,
            .dloss = is_number ? VectorView{} : dloss,
            .dloss_axes = call.dloss ? axes_of(*call.dloss, call.dloss->rank()) : TokenAxes{},
            // No gradient of a logit is beyond its weight in size, and most are below f16's normal numbers.
            .lift = x.dtype == DType::kF16 ? 0x1p15 : 1,
            .factor = call.options.logit_scale * (is_number ? dloss.real(0) : 1),
            .table = table,
            .weights = weights.data,
            .loss_scale = loss_scale.data,
            .gradient_scale = gradient_scale.data};
  }

  LossRowsProblem row_losses() const {
    return {.dtype = x.dtype,
            .rows = rows,
            .classes = classes,
            .pitch = logits.strides[0],
            .logits = logits.data,
            .bias = call.bias ? bias.data : nullptr,
            .logit_scale = call.options.logit_scale,
            .softcap = call.options.softcap.value_or(0),
            .label_smoothing = call.options.label_smoothing,
            .wants_gradients = call.dx || call.dweight || call.dbias,
            .table = table,
            .weights = weights.data,
            .losses = losses.data};
  }

  // Zeroes the results that no chunk will write, and fills what all chunks read.
  void prepare(const Backend& backend, int64_t tokens) const {
    const LossLabels labels = labels_of(call);
    if (tokens < labels.tokens || !labels.values.on_host) {
      if (call.dx) copy_rows(backend, {labels.tokens, channels, rows_of(*call.dx)});
      if (has_token_losses()) copy_rows(backend, {labels.tokens, 1, column_of(*call.loss)});
    }
    for (const std::optional<ChunkSum>& sum : sums) {
      if (sum && tokens == 0) backend.fill(sum->out, 0);
    }
    if (sums[1]) backend.fill(ones, 1);
    if (sums[2]) backend.fill(real_ones, 1);
    if (call.bias) copy_rows(backend, {1, classes, rows_of(bias), rows_of(*call.bias)});
  }

  Tensor take(DType dtype, int64_t height, int64_t width) {
    return matrix(carver.take<std::byte>(height * size_of(dtype), width), dtype, height, width, width);
  }

  static Tensor as_column(const Tensor& vector) {
    const bool is_scalar = vector.rank() == 0;
    return matrix(vector.data, vector.dtype, is_scalar ? 1 : vector.size(0), 1,
                  is_scalar ? 1 : vector.strides[0]);
  }

  const LinearLoss& call;
  int64_t rows;
  int64_t classes;
  int64_t channels;
  DType real;
  WorkspaceCarver carver;  // The products' own workspace follows what it has handed out.
  LossRow* table;
  Tensor weights;
  Tensor losses;
  Tensor loss_scale;
  Tensor gradient_scale;
  Tensor real_ones;
  Tensor ones;
  Tensor bias;
  Tensor x;
  Tensor logits;
  Tensor dlogits;
  std::array<std::optional<ChunkSum>, 3> sums;  // dweight, dbias and the loss.
  size_t totals_size = 0;
  void* part;  // Takes the result of each product but the logits'.
};

// Lists the next tokens that are not ignored, and returns the one after them.
int64_t list_tokens(const LossLabels& labels, int64_t token, std::span<LossRow> table) {
  for (LossRow& row : table) {
    row = {};
    while (row.label == LossRow::kIgnored && token < labels.tokens) row = labels.row_of(token++);
  }
  return token;
}

}  // namespace

LossLabels labels_of(const LinearLoss& call) {
  int64_t tokens = 1;
  for (const int64_t size : call.labels.shape) tokens *= size;
  VectorView values = vector_view(call.labels, 1);
  values.on_host |= tokens == 0;
  return {values, axes_of(call.labels, call.labels.rank()), tokens, call.weight.size(0),
          call.options.ignore_index};
}

LossKernels::LossKernels(const Backend& backend, const LinearLoss& call, int64_t most_tokens) {
  const int64_t real_size = size_of(accumulator_of(call.x.dtype));
  const int64_t row_bytes =
      lesser(pitch_of(call.weight.size(0)) + 2 * call.weight.size(1), kMostRowBytes) * real_size;
  const int64_t tokens = greater(most_tokens, 1);
  // The products' own needs are known only once they are chosen.
  for (int64_t most = most_rows(backend, row_bytes);; most = rows_ * 3 / 4) {
    rows_ = ceil_div(tokens, ceil_div(tokens, most));
    has_several_chunks_ = rows_ < tokens;
    if (choose(backend, call) <= kMostWorkspace || rows_ == 1) return;
  }
}

size_t LossKernels::choose(const Backend& backend, const LinearLoss& call) {
  const Chunk chunk(backend, call, rows_, has_several_chunks_, nullptr);
  name_ = backend.select(chunk.row_losses()).name;
  size_t most = 0;
  const auto kernels_of = [&](const MatmulTensors& tensors, ProductRole role) {
    const std::optional<MatmulProblem> product = plan_matmul(tensors, {});
    MatmulKernels kernels = product ? MatmulKernels(backend, *product, role) : MatmulKernels();
    most = std::max(most, kernels.workspace_size());
    return kernels;
  };
  logits_ = kernels_of(chunk.logits_product(), ProductRole::kResult);
  dx_ = kernels_of(chunk.dx_product(), ProductRole::kGradient);
  for (size_t index = 0; index < sums_.size(); ++index) {
    const std::optional<ChunkSum>& sum = chunk.sums[index];
    if (!sum) continue;
    sums_[index] = {kernels_of(sum->product(0, nullptr), ProductRole::kGradient),
                    kernels_of(sum->product(sum->count_slices() - 1, nullptr), ProductRole::kGradient)};
  }
  workspace_size_ = chunk.carver.size() + most;
  return workspace_size_ - chunk.totals_size;
}

void LossKernels::run(const Backend& backend, const LinearLoss& call, int64_t tokens,
                      std::byte* workspace) const {
  const Chunk chunk(backend, call, rows_, has_several_chunks_, workspace);
  const auto multiply = [&](const MatmulKernels& kernels, const MatmulTensors& tensors) {
    const std::optional<MatmulProblem> product = plan_matmul(tensors, {});
    if (product) kernels.run(backend, *product, workspace + chunk.carver.size());
  };
  const auto step = [&](const auto& problem) { backend.select(problem).run(backend, problem, nullptr); };
  chunk.prepare(backend, tokens);

  LossWeightsProblem weighing = chunk.weighing(backend.device(), tokens);
  std::array<LossRow, kMostRows> listed;
  if (weighing.labels.values.on_host) weighing.listed = listed.data();
  int64_t unlisted = 0;
  for (int64_t first = 0; first < tokens; first += rows_) {
    if (weighing.listed) unlisted = list_tokens(weighing.labels, unlisted, std::span(listed).first(rows_));
    weighing.first_token = first;
    step(weighing);
    copy_rows(backend, {rows_, chunk.channels, rows_of(chunk.x), rows_of(call.x, chunk.table)});
    multiply(logits_, chunk.logits_product());
    step(chunk.row_losses());
    if (chunk.has_token_losses())
      copy_rows(backend, {rows_, 1, column_of(*call.loss, chunk.table), column_of(chunk.losses)});
    if (call.dx) {
      multiply(dx_, chunk.dx_product());
      copy_rows(backend, {rows_, chunk.channels, rows_of(*call.dx, chunk.table), rows_of(chunk.dx_part()),
                          chunk.gradient_scale.data});
    }
    for (size_t index = 0; index < sums_.size(); ++index) {
      const std::optional<ChunkSum>& sum = chunk.sums[index];
      for (int64_t piece = 0; sum && piece < sum->count_slices(); ++piece) {
        multiply(sums_[index][piece + 1 < sum->count_slices() ? 0 : 1], sum->product(piece, chunk.part));
        step(sum->addition(piece, chunk.part, first == 0, first + rows_ >= tokens));
      }
    }
  }
}

}  // namespace seqkern
