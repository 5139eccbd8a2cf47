#include "ops/loss_chunks.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/workspace.h"
#include "core/integers.h"
#include "ops/matmul_planner.h"
#include "ops/reduction.h"

namespace seqkern {
namespace {

constexpr int64_t kMostWorkspace = 256 << 20;
constexpr int64_t kMostRowBytes = 192 << 20;  // Of all rows together.
constexpr int64_t kMostRows = 2048;

// Of the weight's gradient in x's type, up to more than any device has.
int64_t narrow_gradient_bytes(const LinearLoss& call) {
  return lesser(call.weight.size(0) * call.weight.size(1), int64_t{1} << 40) * size_of(call.x.dtype);
}

// A GPU needs long chunks to hide its pass over the weight's gradient. One that is given in the type of sums
// needs no totals, and its caller will soon need room for it in 16 bits, so the chunks may take as much.
int64_t spare_bytes(const Backend& backend, const LinearLoss& call) {
  if (backend.is_cpu() || !call.dweight || call.dweight->dtype == call.x.dtype) return 0;
  return narrow_gradient_bytes(call);
}

// The most rows of a chunk under short totals, or 0 where those in f32 are small or the chunks too many. It
// takes 1,024 to hide the pass over the totals. More must have logits of at most half the gradient's size.
int64_t rows_for_short_totals(const LinearLoss& call, int64_t tokens) {
  if (!call.dweight || call.dweight->dtype != DType::kBF16 ||
      2 * narrow_gradient_bytes(call) <= kMostWorkspace)
    return 0;
  const int64_t rows = call.weight.size(1) >= 2 * kMostRows ? kMostRows : kMostRows / 2;
  return tokens <= ShortTotals::kMostChunks * rows ? rows : 0;
}

// Every chunk reads the weight twice and its gradient once, which only many rows repay. On the CPU more than
// these gain less than faulting in their pages costs. A GPU's tiles divide a power of two best.
int64_t most_rows(const Backend& backend, int64_t rows_that_fit) {
  constexpr int64_t kEnoughOnCpu = 512;
  const int64_t rows = clamped(rows_that_fit, 1, backend.is_cpu() ? kEnoughOnCpu : kMostRows);
  return rows < kEnoughOnCpu ? rows : static_cast<int64_t>(std::bit_floor<uint64_t>(rows));
}

// An odd number of steps, so that the rows fall in different sets of a cache.
int64_t pitch_of(int64_t classes, bool is_fused) {
  const int64_t step = is_fused ? FusedLossProblem::kPitchStep : LossRowsProblem::kPitchStep;
  return (ceil_div(classes, step) | 1) * step;
}

bool wants_gradients(const LinearLoss& call) { return call.dx || call.dweight || call.dbias; }

// Fused logits are in the workspace only as their gradients.
DType logits_type(const LinearLoss& call, bool is_fused) {
  return is_fused ? call.x.dtype : accumulator_of(call.x.dtype);
}
bool stores_logits(const LinearLoss& call, bool is_fused) { return !is_fused || wants_gradients(call); }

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

// out = the sum over the chunks of scale * left @ right.
struct ChunkSum {
  Tensor left;
  Tensor right;
  Tensor out;
  Tensor scale;
  std::optional<Tensor> totals = {};     // In the type of sums, if there are several chunks and `out` is not.
  std::optional<void*> remainders = {};  // Or else those of ShortTotals.

  // The totals lie in memory as `out` does.
  bool is_by_columns() const { return out.size(1) == 1 || (out.strides[0] == 1 && out.size(0) > 1); }
  Tensor along_memory(const Tensor& some) const { return is_by_columns() ? transposed(some) : some; }

  // cuBLASLt is fast only where the columns of `left` are whole vectors, so the last few rows go apart.
  std::array<Range, 2> body_and_tail() const {
    const int64_t body = round_down(out.size(0), 8);
    return {{{0, body}, {body, out.size(0)}}};
  }

  std::optional<MatmulProblem> scaled_product(Range rows, bool is_on_host) const {
    std::optional<MatmulProblem> problem =
        plan_matmul({slice(left, rows), right, slice(totals.value_or(out), rows)}, {});
    if (problem) problem->scales = {with_address(scale).data, scale.dtype, is_on_host, 0};
    return problem;
  }

  // None for short totals, to which the fused step adds.
  std::optional<MatmulProblem> product(Range rows, const Tensor& keeps_out, Device device) const {
    if (remainders) return std::nullopt;
    std::optional<MatmulProblem> problem = scaled_product(rows, device == Device{});
    if (problem) problem->keeps_out = with_address(keeps_out).data;
    return problem;
  }

  void round_totals(const Backend& backend) const {
    if (!totals) return;
    const Tensor lines = along_memory(out);
    copy_rows(backend, {lines.size(0), lines.size(1), rows_of(lines), rows_of(along_memory(*totals))});
  }
};

// What the workspace holds, and the steps on it. Without a workspace it is for choosing kernels.
struct Chunk {
  Chunk(const LinearLoss& given, int64_t row_count, bool is_one_of_several, Fusion fusion,
        std::byte* workspace)
      : call(given),
        is_fused(fusion != Fusion::kNone),
        rows(row_count),
        classes(call.weight.size(0)),
        channels(call.weight.size(1)),
        pitch(pitch_of(classes, is_fused)),
        real(accumulator_of(call.x.dtype)),
        carver(workspace),
        table(carver.take<LossRow>(rows)),
        weights(take(real, rows, 1)),
        losses(take(real, rows, 1)),
        loss_scale(take(real, 1, 1)),
        gradient_scale(take(real, 1, 1)),
        real_zero(take(real, 1, 1)),
        real_ones(take(real, rows, 1)),
        factors(is_fused ? carver.take<float>(rows) : nullptr),
        ones(take(call.x.dtype, rows, 1)),
        bias(take(real, call.bias ? 1 : 0, pitch)),
        x(take(call.x.dtype, rows, channels)),
        logits(take(logits_type(call, is_fused), stores_logits(call, is_fused) ? rows : 0, pitch)),
        dx(take(real, call.dx ? rows : 0, channels)) {
    logits.shape = {rows, classes};
    dlogits = matrix(logits.data, x.dtype, rows, classes, pitch * size_of(logits.dtype) / size_of(x.dtype));
    if (call.dweight) sums[0] = {transposed(dlogits), x, *call.dweight, gradient_scale};
    if (call.dbias) sums[1] = {transposed(dlogits), ones, as_column(*call.dbias), gradient_scale};
    if (call.loss && !has_token_losses())
      sums[2] = {transposed(losses), real_ones, as_column(*call.loss), loss_scale};

    if (fusion == Fusion::kLossesAndShortTotals && sums[0]) {
      totals_size = ShortTotals::remainder_bytes(classes, channels);
      sums[0]->remainders = carver.take<std::byte>(static_cast<int64_t>(totals_size));
    }
    for (std::optional<ChunkSum>& sum : sums) {
      if (sum && sum->out.empty()) sum.reset();
      if (!sum || sum->remainders || !is_one_of_several || sum->out.dtype == real) continue;
      const Tensor lines = sum->along_memory(sum->out);
      sum->totals = sum->along_memory(take(real, lines.size(0), lines.size(1)));
      totals_size += lines.size(0) * lines.size(1) * size_of(real);
    }
  }

  bool has_token_losses() const { return call.loss && call.options.reduction == Reduction::kNone; }

  std::optional<MatmulProblem> logits_product() const {
    return plan_matmul({x, call.weight.permute({1, 0}), logits}, {});
  }
  std::optional<MatmulProblem> dx_product() const { return plan_matmul({dlogits, call.weight, dx}, {}); }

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
            .pitch = pitch,
            .logits = logits.data,
            .bias = call.bias ? bias.data : nullptr,
            .logit_scale = call.options.logit_scale,
            .softcap = call.options.softcap.value_or(0),
            .label_smoothing = call.options.label_smoothing,
            .wants_gradients = wants_gradients(call),
            .table = table,
            .weights = weights.data,
            .losses = losses.data};
  }

  std::optional<FusedLossProblem> fused_losses(bool is_first, bool is_last) const {
    const std::optional<MatmulProblem> product = logits_product();
    if (!product) return std::nullopt;
    FusedLossProblem problem{*product, row_losses(), factors, ones.data, x.data, std::nullopt};
    if (const std::optional<ChunkSum>& sum = sums[0]; sum && sum->remainders) {
      if (const std::optional<MatmulProblem> added = sum->scaled_product({0, classes}, false))
        problem.dweight = {*added, *sum->remainders, is_first, is_last};
    }
    return problem;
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
    backend.fill(real_zero, 0);
    backend.fill(real_ones, 1);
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
  bool is_fused;
  int64_t rows;
  int64_t classes;
  int64_t channels;
  int64_t pitch;  // Of the logits and the bias.
  DType real;
  WorkspaceCarver carver;  // The products' own workspace follows what it has handed out.
  LossRow* table;
  Tensor weights;
  Tensor losses;
  Tensor loss_scale;
  Tensor gradient_scale;
  Tensor real_zero;
  Tensor real_ones;
  float* factors;  // Of fused rows.
  Tensor ones;     // Or those factors.
  Tensor bias;
  Tensor x;
  Tensor logits;
  Tensor dx;
  Tensor dlogits;
  std::array<std::optional<ChunkSum>, 3> sums;  // dweight, dbias and the loss.
  size_t totals_size = 0;
};

std::optional<Kernel<FusedLossProblem>> fused_kernel(const Backend& backend, const LinearLoss& call,
                                                     int64_t rows, Fusion fusion) {
  if (size_of(call.x.dtype) != 2) return std::nullopt;
  const std::optional<FusedLossProblem> problem =
      Chunk(call, rows, false, fusion, nullptr).fused_losses(true, true);
  return problem ? backend.offer(*problem) : std::nullopt;
}

// What a row takes of the workspace, up to more than any may.
int64_t bytes_of_row(const LinearLoss& call, bool is_fused) {
  const int64_t logits = stores_logits(call, is_fused) ? pitch_of(call.weight.size(0), is_fused) : 1;
  return lesser(logits, kMostRowBytes) * size_of(logits_type(call, is_fused)) +
         lesser(2 * call.weight.size(1), kMostRowBytes) * size_of(accumulator_of(call.x.dtype));
}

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
  const int64_t tokens = greater(most_tokens, 1);
  const int64_t short_rows = rows_for_short_totals(call, tokens);
  if (short_rows > 0 &&
      fused_kernel(backend, call, lesser(tokens, short_rows), Fusion::kLossesAndShortTotals)) {
    const Fusion fusion = tokens > short_rows ? Fusion::kLossesAndShortTotals : Fusion::kLosses;
    const size_t size = choose(backend, call, tokens, short_rows, fusion);
    if (fused_ && std::cmp_less_equal(size, kMostWorkspace + narrow_gradient_bytes(call))) return;
  }
  const int64_t row_bytes =
      bytes_of_row(call, fused_kernel(backend, call, lesser(tokens, kMostRows), Fusion::kLosses).has_value());
  const int64_t spare = spare_bytes(backend, call);
  // The products' own needs are known only once they are chosen.
  for (int64_t most = most_rows(backend, (kMostRowBytes + spare) / row_bytes);; most = rows_ * 3 / 4) {
    const size_t size = choose(backend, call, tokens, most, Fusion::kLosses);
    if (std::cmp_less_equal(size, kMostWorkspace + spare) || rows_ == 1) return;
  }
}

size_t LossKernels::choose(const Backend& backend, const LinearLoss& call, int64_t tokens, int64_t most_rows,
                           Fusion fusion) {
  rows_ = ceil_div(tokens, ceil_div(tokens, most_rows));
  has_several_chunks_ = rows_ < tokens;
  fused_ = fused_kernel(backend, call, rows_, fusion);
  fusion_ = fused_ ? fusion : Fusion::kNone;
  const Chunk chunk(call, rows_, has_several_chunks_, fusion_, nullptr);
  name_ = fused_ ? fused_->name : backend.select(chunk.row_losses()).name;
  size_t most = fused_ ? fused_->workspace_size : 0;
  const auto kernels_of = [&](const std::optional<MatmulProblem>& product, ProductRole role) {
    MatmulKernels kernels = product ? MatmulKernels(backend, *product, role) : MatmulKernels();
    most = std::max(most, kernels.workspace_size());
    return kernels;
  };
  if (!fused_) logits_ = kernels_of(chunk.logits_product(), ProductRole::kResult);
  dx_ = kernels_of(chunk.dx_product(), ProductRole::kWideGradient);
  for (size_t index = 0; index < sums_.size(); ++index) {
    const std::optional<ChunkSum>& sum = chunk.sums[index];
    for (size_t part = 0; sum && part < 2; ++part) {
      sums_[index][part] =
          kernels_of(sum->product(sum->body_and_tail()[part], chunk.real_ones, backend.device()),
                     ProductRole::kWideGradient);
    }
  }
  workspace_size_ = chunk.carver.size() + most;
  return workspace_size_ - chunk.totals_size;
}

void LossKernels::run(const Backend& backend, const LinearLoss& call, int64_t tokens,
                      std::byte* workspace) const {
  const Chunk chunk(call, rows_, has_several_chunks_, fusion_, workspace);
  const auto multiply = [&](const MatmulKernels& kernels, const std::optional<MatmulProblem>& product) {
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
    if (fused_) {
      fused_->run(backend, *chunk.fused_losses(first == 0, first + rows_ >= tokens),
                  workspace + chunk.carver.size());
    } else {
      multiply(logits_, chunk.logits_product());
      step(chunk.row_losses());
    }
    if (chunk.has_token_losses())
      copy_rows(backend, {rows_, 1, column_of(*call.loss, chunk.table), column_of(chunk.losses)});
    if (call.dx) {
      multiply(dx_, chunk.dx_product());
      copy_rows(backend, {rows_, chunk.channels, rows_of(*call.dx, chunk.table), rows_of(chunk.dx),
                          chunk.gradient_scale.data, chunk.factors});
    }
    const Tensor& keeps_out = first == 0 ? chunk.real_zero : chunk.real_ones;
    for (size_t index = 0; index < sums_.size(); ++index) {
      const std::optional<ChunkSum>& sum = chunk.sums[index];
      for (size_t part = 0; sum && part < 2; ++part)
        multiply(sums_[index][part], sum->product(sum->body_and_tail()[part], keeps_out, backend.device()));
    }
  }
  for (const std::optional<ChunkSum>& sum : chunk.sums) {
    if (sum && tokens > 0) sum->round_totals(backend);
  }
}

}  // namespace seqkern
