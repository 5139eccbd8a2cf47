#include "cuda/ctc/logit_types.cuh"
#include "cuda/ctc/stages.h"
#include "cuda/ctc/team.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kInFlight = 8;
constexpr int kThreads = 256;

// Greater for a greater logit, NaN above all, and then for an earlier class.
__device__ __forceinline__ unsigned long long rank_of(float logit, int index) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);  // The sum has no negative zero.
  const uint32_t order = isnan(logit) ? UINT32_MAX : logit < 0 ? ~bits : bits | 0x80000000U;
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(index);
}

// A team to a frame of an item.
template <class T>
__global__ void __launch_bounds__(kThreads)
    best_class_kernel(const __grid_constant__ CtcInputs inputs, int32_t* best, int team_size) {
  const Team team(team_size);
  const FrameOfItem at(team.row, inputs.batch);
  const int classes = at.frame < inputs.frames_of(at.item) ? static_cast<int>(inputs.classes) : 0;
  const T* logits = static_cast<const T*>(inputs.logits.data) + inputs.logits.offset(at.frame, at.item);
  const int64_t step = team.size * inputs.logits.class_stride;
  logits += team.member * inputs.logits.class_stride;
  float greatest = -INFINITY;
  int its_class = team.member;
  for (int first = team.member; first < classes; first += kInFlight * team.size) {
    float values[kInFlight];
#pragma unroll
    for (int place = 0; place < kInFlight; ++place, logits += step) {
      values[place] = first + place * team.size < classes ? static_cast<float>(*logits) : -INFINITY;
    }
#pragma unroll
    for (int place = 0; place < kInFlight; ++place) {
      if (values[place] <= greatest || isnan(greatest)) continue;
      greatest = values[place];
      its_class = first + place * team.size;
    }
  }
  const auto rank = team.reduce(rank_of(greatest, its_class), 0ULL, [](auto a, auto b) { return max(a, b); });
  if (classes > 0 && team.member == 0) best[at.item * inputs.frames + at.frame] = static_cast<int32_t>(~rank);
}

// A block to an item.
__global__ void __launch_bounds__(kThreads)
    collapse_kernel(const __grid_constant__ CtcDecodeProblem problem, const int32_t* all_best) {
  const Team team(kThreads);
  const int64_t frames = problem.frames_of(team.row);
  const int32_t* best = all_best + team.row * problem.frames;
  int count = 0;
  for (int first = 0; first < frames; first += kThreads) {
    const int frame = first + team.member;
    const bool is_kept = frame < frames && best[frame] != problem.blank &&
                         !(problem.merge_repeated && frame > 0 && best[frame] == best[frame - 1]);
    const auto [rank, kept] = team.rank(is_kept);
    if (is_kept) problem.labels.at(team.row, count + rank) = best[frame];
    count += kept;
  }
  for (int place = count + team.member; place < problem.frames; place += kThreads)
    problem.labels.at(team.row, place) = -1;
  if (team.member == 0) problem.lengths.data[team.row * problem.lengths.stride] = frames < 0 ? -1 : count;
}

}  // namespace

void decode_greedily(const Queue& queue, const CtcDecodeProblem& problem, int32_t* best) {
  constexpr int kLongRow = 4096;  // From here on a block's barriers cost little, and there may be few rows.
  const int team_size =
      Team::size_for(problem.classes, kInFlight, problem.classes >= kLongRow ? kThreads : kWarpSize);
  const auto best_class = for_logit_type(problem, []<class T>(T) { return best_class_kernel<T>; });
  launch(queue, best_class, Team::grid(problem.frames * problem.batch, team_size), problem, best, team_size);
  launch(queue, collapse_kernel, {problem.batch, kThreads}, problem, best);
}

}  // namespace seqkern::cuda
