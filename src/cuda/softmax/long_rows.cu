// A row lies in the registers of a block, or on Hopper of a cluster, as it lay in memory: widened, it would
// leave room for too few loads. Each warp sums below its own peak, so the warps have to meet only once.
//
// Where all blocks run at once, none computes while others load. There, 16-bit rows keep their powers in f32
// and so take one exponential instead of two.
#include "cuda/lanes.cuh"
#include "cuda/softmax/plain.cuh"
#include "cuda/softmax/totals.cuh"
#include "gpu/softmax/tiling.h"

namespace seqkern::cuda::softmax {
namespace {

// Two such blocks fit on a multiprocessor, so that one loads while one computes.
constexpr int kMostWarps = 16;

// A thread's vectors. Powers that it keeps take twice the registers.
constexpr int steps_of(bool keeps_powers) { return keeps_powers ? 5 : 8; }

struct Spread {
  int64_t source_stride;  // Between rows, in bytes.
  int64_t result_stride;
  Divisor parts;  // The blocks of a row.
};

// One instruction instead of five rounds of shuffles. Floats but NaN are in the order of these integers.
__device__ __forceinline__ float peak_over_warp(float peak) {
  const auto ordered = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  return __int_as_float(ordered(__reduce_max_sync(kAllLanes, ordered(__float_as_int(peak)))));
}

// Merger's sum of a list, by a whole warp, in one round of exponentials. Every warp of a row repeats this,
// and each lane takes kAtOnce entries together.
template <int kAtOnce>
__device__ __forceinline__ Summary<float> total_of(const Summary<float>* list, int count, float slope) {
  const auto for_each = [&](auto visit) {
#pragma unroll 1
    for (int first = threadIdx.x % kWarpSize; first < count; first += kAtOnce * kWarpSize) {
#pragma unroll
      for (int index = first, turn = 0; turn < kAtOnce; ++turn, index += kWarpSize)
        visit(index < count ? list[index] : Merger<float, true>::of_nothing());
    }
  };
  float peak = -FLT_MAX;
  for_each([&](Summary<float> own) { peak = fmaxf(peak, own.peak); });
  peak = peak_over_warp(peak);
  float sum = 0;
  int ones = 0;
  for_each([&](Summary<float> own) {
    const float weight = fast_exp2((own.peak - peak) * slope);
    sum += weight == 1 ? own.sum : (own.sum + 1) * weight;
    ones += weight == 1;
  });
  return {peak, sum_over_lanes(sum, kWarpSize) + static_cast<float>(__reduce_add_sync(kAllLanes, ones) - 1)};
}

// Every thread gives its warp's summary, and gets its row's.
template <int kAtOnce>
__device__ __forceinline__ Summary<float> merged_over_warps(Summary<float> own, int part, int parts,
                                                            float slope) {
  auto* table = reinterpret_cast<Summary<float>*>(shared_memory() + kTableStart);
  const int lane = threadIdx.x % kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  Summary<float>* entry = table + part * warps + threadIdx.x / kWarpSize;
  if (parts > 1) {
    inbox().expect(parts * warps * sizeof own);
    if (lane < parts) inbox().send(lane, entry, own);
    inbox().await();
  } else {
    if (lane == 0) *entry = own;
    __syncthreads();
  }
  return total_of<kAtOnce>(table, parts * warps, slope);
}

// The registers allow 36 warps on a multiprocessor.
template <class T, bool kKeepsPowers, int kSteps = steps_of(kKeepsPowers)>
__global__ void __maxnreg__(56) forward(const PlainArguments arguments, const Spread spread) {
  constexpr int kWidth = 16 / sizeof(T);
  using Packed = Vectors<float, kWidth>;
  using Words = Vector<uint32_t, 4>;
  const int row = static_cast<int>(blockIdx.x) / spread.parts;
  const int parts = spread.parts.value();
  const int part = blockIdx.x - row * parts;
  const int lane = threadIdx.x % kWarpSize;
  const int first = (part * blockDim.x + threadIdx.x - lane) * kSteps + lane;
  const int left = arguments.length / kWidth - first;
  const auto for_each_step = [&](auto visit) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step * kWarpSize < left) visit(step);
    }
  };

  Words x[kSteps] = {};
  const auto* source = reinterpret_cast<const Words*>(arguments.source + row * spread.source_stride) + first;
  if constexpr (kKeepsPowers) ptx::follow_previous_kernel();
  for_each_step([&](int step) { x[step] = source[step * kWarpSize]; });
  if (parts > 1) inbox().open();
  // The compiler must not keep what an earlier pass has widened.
  const auto widened = [&](int step) {
    for (uint32_t& word : x[step].element) asm volatile("" : "+r"(word));
    return Packed::load(&x[step], kPlainType<T>);
  };

  const LogitScale<float> scale(arguments.logit_scale);
  const float slope = scale.slope();
  float peak = -FLT_MAX;
  if constexpr (kIsHalf<T>) {
    const uint32_t signs = scale.sign < 0 ? 0x80008000 : 0;
    uint32_t pair = pack<T>(-INFINITY, -INFINITY);
    for_each_step([&](int step) {
      for (const uint32_t word : x[step].element) pair = larger_halves<T>(pair, word ^ signs);
    });
    peak = fmaxf(peak, fmaxf(unpack<T>(pair).x, unpack<T>(pair).y) * fabsf(scale.sign));
  } else {
    for_each_step([&](int step) {
      for (const float value : widened(step).element) peak = fmaxf(peak, value * scale.sign);
    });
  }
  peak = peak_over_warp(peak);

  const auto power = [&](float value) { return fast_exp2(scale.below(peak, value) * slope); };
  float sum = 0;
  float ones = 0;  // With `log`, the terms of the peak and its equals are counted apart.
  typename Packed::Values powers[kSteps] = {};
  if constexpr (kKeepsPowers) {
    for_each_step([&](int step) {
      powers[step] = widened(step);
      for (float& value : powers[step].element) sum += value = power(value);
    });
  } else if (arguments.log) {
    for_each_step([&](int step) {
      for (const float value : widened(step).element) {
        const float term = power(value);
        const float one = term == 1;
        ones += one;
        sum += term - one;
      }
    });
    ones = sum_over_lanes(ones, kWarpSize);
  } else {
    for_each_step([&](int step) {
      for (const float value : widened(step).element) sum += power(value);
    });
  }
  constexpr int kAtOnce = kKeepsPowers ? 4 : 1;  // Only a lone wave of blocks waits for the merge.
  const Summary<float> total =
      merged_over_warps<kAtOnce>({peak, sum_over_lanes(sum, kWarpSize) + (ones - 1)}, part, parts, slope);

  const float own_peak = peak;
  peak = total.peak;
  const float normaliser = normaliser_of(total.sum, arguments.gain, arguments.log, arguments.inf_as_zero);
  auto* result = reinterpret_cast<Words*>(arguments.result + row * spread.result_stride) + first;
  const auto write = [&](auto result_of) {
    for_each_step([&](int step) {
      auto values = kKeepsPowers ? powers[step] : widened(step);
      for (float& value : values.element) value = result_of(value);
      Packed::store(result + step * kWarpSize, kPlainType<T>, values);
    });
  };
  if constexpr (kKeepsPowers) {
    const float factor = fast_exp2((own_peak - peak) * slope) * normaliser;
    write([&](float kept) { return kept * factor; });
  } else if (arguments.log) {
    write(
        [&](float value) { return fmaf(scale.below(peak, value), scale.size, normaliser) * arguments.gain; });
  } else {
    write([&](float value) { return power(value) * normaliser; });
  }
}

int64_t vectors_of(const SoftmaxProblem& problem) {
  return problem.geometry.length * size_of(problem.source_type) / 16;
}

// How a row is dealt out.
struct Division {
  int parts;
  int64_t warps;  // Of a part.
  bool keeps_powers;

  static Division best(const SoftmaxProblem& problem, const DeviceInfo& device, bool has_clusters) {
    constexpr int kWarpsAtOnce = 32;
    const Division keeping(problem, device, has_clusters, true);
    const bool suits = size_of(problem.source_type) == 2 && !problem.log && keeping.warps <= kMostWarps &&
                       problem.geometry.rows * keeping.parts * keeping.warps <=
                           int64_t{kWarpsAtOnce} * device.multiprocessors;
    return suits ? keeping : Division(problem, device, has_clusters, false);
  }

  Division(const SoftmaxProblem& problem, const DeviceInfo& device, bool has_clusters, bool keeps)
      : keeps_powers(keeps) {
    // A cluster of 16 needs a group of as many multiprocessors, and a device has eight groups at most.
    const int most_parts = !has_clusters ? 1 : device.multiprocessors >= 8 * 16 ? 16 : 8;
    // Small blocks wait least for their slowest warp, but a cluster does not pay for two of them.
    constexpr int kGoodWarps = 4;
    const int64_t all_warps = ceil_div(vectors_of(problem), steps_of(keeps) * kWarpSize);
    parts = all_warps <= 2 * kGoodWarps
                ? 1
                : static_cast<int>(lesser(ceil_div(all_warps, kGoodWarps), most_parts));
    warps = ceil_div(all_warps, parts);
  }
};

template <bool kHasClusters>
void launch_long_rows(const Queue& queue, const SoftmaxProblem& problem, std::byte* /*workspace*/) {
  const int bytes = size_of(problem.source_type);
  const PlainArguments arguments(problem, gpu::SoftmaxExtras(problem), 1);
  const SoftmaxOffsets& stride = problem.geometry.inner().stride;
  const auto [parts, warps, keeps_powers] = Division::best(problem, queue.device, kHasClusters);
  const Grid grid{.blocks = int64_t{arguments.rows} * parts,
                  .threads = static_cast<int>(warps) * kWarpSize,
                  .shared_memory = kTableStart + parts * warps * sizeof(Summary<float>),
                  .cluster_size = parts > 1 ? parts : 0,
                  .early = kHasClusters && keeps_powers};
  const auto kernel = for_plain_type(problem.source_type, [keeps = keeps_powers]<class T>(T) {
    return keeps ? forward<T, kIsHalf<T>> : forward<T, false>;
  });
  launch(queue, kernel, grid, arguments,
         Spread{stride.source * bytes, stride.result * bytes, Divisor(parts)});
}

}  // namespace

Candidate<SoftmaxProblem> long_rows(const SoftmaxProblem& problem, const DeviceInfo& device, CudaPath path) {
  const SoftmaxGeometry& geometry = problem.geometry;
  const bool has_clusters = path == CudaPath::kHopper;
  if (!gpu::has_whole_rows(geometry, 16 / size_of(problem.source_type)) || geometry.row_rank > 1 ||
      vectors_of(problem) < steps_of(false) * kWarpSize / 2 ||
      Division::best(problem, device, has_clusters).warps > kMostWarps) {
    return {};
  }
  return has_clusters ? offer<SoftmaxProblem, launch_long_rows<true>>("long_rows")
                      : offer<SoftmaxProblem, launch_long_rows<false>>("long_rows");
}

}  // namespace seqkern::cuda::softmax
