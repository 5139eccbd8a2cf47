#include "opencl/loss/select.h"

#include "core/integers.h"
#include "gpu/reject_f64.h"
#include "opencl/queue.h"

namespace seqkern::opencl {
namespace {

// The structs are as in loss.cl.
struct Weighing {
  TokenAxes label_axes;
  TokenAxes dloss_axes;
  int64_t rows;
  int64_t first_token;
  int64_t tokens;
  int64_t classes;
  int64_t ignore_index;
  int64_t divisor;
  float lift;
  float factor;
};

struct Rules {
  int64_t classes;
  int64_t pitch;
  float scale;
  float cap;
  float smoothing;
  int32_t dtype;
};

struct RowsLayout {
  TokenAxes axes;
  int64_t channel_stride;
  int64_t dtype;
};

constexpr int kCopiedEach = 4;

int group_size_of(const DeviceInfo& device) {
  return device.is_gpu && device.max_group_size >= 256 ? 256 : OpenClOptions::kLeastGroupSize;
}

template <class... Values>
void launch(const Queue& queue, const char* kernel_name, int64_t groups, const Values&... values) {
  const int group_size = group_size_of(queue.device());
  queue.launch(Program("loss/loss.cl").define("GROUP_SIZE", group_size).define("COPIED_EACH", kCopiedEach),
               kernel_name, {groups, group_size}, values...);
}

void run_weighing(const Backend& backend, const LossWeightsProblem& problem, std::byte* /*workspace*/) {
  const Queue& queue = queue_of(backend);
  const LossLabels& labels = problem.labels;
  if (problem.listed) queue.send(problem.table, problem.listed, problem.rows * sizeof(LossRow));
  const Weighing weighing{labels.axes,
                          problem.dloss_axes,
                          problem.rows,
                          problem.first_token,
                          labels.tokens,
                          labels.classes,
                          labels.ignore_index,
                          problem.divisor,
                          static_cast<float>(problem.lift),
                          static_cast<float>(problem.factor / problem.lift)};
  launch(queue, "weigh", 1, weighing, problem.listed ? VectorView{} : labels.values, problem.dloss,
         problem.table, problem.weights, problem.loss_scale, problem.gradient_scale);
}

void run_rows(const Backend& backend, const LossRowsProblem& problem, std::byte* /*workspace*/) {
  const Rules rules{problem.classes,
                    problem.pitch,
                    static_cast<float>(problem.logit_scale / (problem.softcap > 0 ? problem.softcap : 1)),
                    static_cast<float>(problem.softcap),
                    static_cast<float>(problem.label_smoothing),
                    static_cast<int32_t>(problem.dtype)};
  launch(queue_of(backend), "find_losses", problem.rows, rules, problem.wants_gradients, problem.logits,
         problem.bias, problem.table, problem.weights, problem.losses);
}

void run_copy(const Backend& backend, const RowCopyProblem& problem, std::byte* /*workspace*/) {
  const Queue& queue = queue_of(backend);
  const int64_t pieces = ceil_div(problem.channels, int64_t{group_size_of(queue.device())} * kCopiedEach);
  const auto layout = [](const RowsView& view) {
    return RowsLayout{view.axes, view.channel_stride, static_cast<int64_t>(view.dtype)};
  };
  const auto& [rows, channels, target, source, scale, no_factors] = problem;
  launch(queue, "copy_rows", rows * pieces, channels, pieces, target.data, target.table, layout(target),
         source.data, source.table, layout(source), scale);
}

}  // namespace

Kernel<LossWeightsProblem> select_kernel(const LossWeightsProblem& /*problem*/) {
  return {"loss_weights", 0, run_weighing};
}

Kernel<LossRowsProblem> select_kernel(const LossRowsProblem& problem) {
  gpu::reject_f64("linear_cross_entropy", "opencl", problem.dtype);
  return {"loss_rows", 0, run_rows};
}

Kernel<RowCopyProblem> select_kernel(const RowCopyProblem& /*problem*/) { return {"copy_rows", 0, run_copy}; }

}  // namespace seqkern::opencl
