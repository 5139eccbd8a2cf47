// cuBLASLt's matrices are column-major, so it computes the transpose of out: its A is our y, and its B our x.
#include <mutex>
#include <unordered_map>

#include "cuda/matmul/cublas_library.h"
#include "cuda/matmul/families.h"
#include "cuda/runtime.h"

namespace seqkern::cuda::matmul {
namespace {

// What NVIDIA advises for Hopper. Most algorithms need none.
constexpr uint64_t kMostWorkspace = 32 << 20;

// A matrix as it lies in memory.
struct Stored {
  bool is_transposed;
  int64_t length;  // Of a line of neighbours.
  int64_t lines;
  int64_t pitch;
  int64_t batch_stride;

  bool operator==(const Stored&) const = default;
};

std::optional<Stored> stored(const MatmulAxis& down, const MatmulAxis& across, const MatmulAxis& batch,
                             int64_t MatmulOffsets::*tensor) {
  for (const bool is_transposed : {false, true}) {
    const MatmulAxis& along = is_transposed ? across : down;
    const MatmulAxis& lines = is_transposed ? down : across;
    const int64_t pitch = lines.size == 1 ? along.size : lines.stride.*tensor;
    if ((along.size == 1 || along.stride.*tensor == 1) && pitch >= along.size && pitch <= INT32_MAX &&
        lines.size <= INT32_MAX && batch.stride.*tensor >= 0) {
      return Stored{is_transposed, along.size, lines.size, pitch, batch.stride.*tensor};
    }
  }
  return std::nullopt;
}

// All that the choice of an algorithm depends on.
struct Gemm {
  int device;
  DType operands;
  DType results;
  bool may_use_tf32;
  bool has_factors_on_device;
  int32_t batches;
  Stored a;
  Stored b;
  Stored c;

  bool operator==(const Gemm&) const = default;
};

struct GemmHash {
  size_t operator()(const Gemm& gemm) const {
    return ((gemm.a.length * 8191 + gemm.a.lines) * 8191 + gemm.c.lines) * 8191 + gemm.batches;
  }
};

std::optional<Gemm> as_gemm(const MatmulProblem& problem, int device) {
  // Under a scale of zero cuBLASLt reads no operand, and would lose their NaN.
  if (!is_floating(problem.x_dtype) || (problem.scales && !problem.keeps_out) ||
      static_cast<float>(problem.scale) == 0 || problem.sums.rank > 0 || problem.batches.rank > 1 ||
      problem.batches.count() > INT32_MAX || !is_aligned(problem.x) || !is_aligned(problem.y) ||
      !is_aligned(problem.out)) {
    return std::nullopt;
  }
  const MatmulAxis batch = problem.batches.rank == 0 ? MatmulAxis{} : problem.batches.axes[0];
  const auto a = stored(problem.n, problem.k, batch, &MatmulOffsets::y);
  const auto b = stored(problem.k, problem.m, batch, &MatmulOffsets::x);
  const auto c = stored(problem.n, problem.m, batch, &MatmulOffsets::out);
  if (!a || !b || !c || c->is_transposed) return std::nullopt;
  return Gemm{device,
              problem.x_dtype,
              problem.out_dtype,
              problem.may_use_tf32,
              problem.keeps_out != nullptr,
              static_cast<int32_t>(batch.size),
              *a,
              *b,
              *c};
}

cudaDataType type_of(DType dtype) {
  if (dtype == DType::kF32) return CUDA_R_32F;
  return dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
}

using Algorithm = std::optional<cublasLtMatmulHeuristicResult_t>;

// The descriptors of a product.
class Call {
 public:
  Call(const Cublas& cublas, const Gemm& gemm) : cublas_(cublas), gemm_(gemm) {
    const auto arithmetic = gemm.may_use_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    cublas.check(cublas.init_operation(&operation_, sizeof operation_, arithmetic, CUDA_R_32F));
    set(cublas.set_operation, operation_, CUBLASLT_MATMUL_DESC_TRANSA,
        gemm.a.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(cublas.set_operation, operation_, CUBLASLT_MATMUL_DESC_TRANSB,
        gemm.b.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (gemm.has_factors_on_device)
      set(cublas.set_operation, operation_, CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
    describe(a_, gemm.a, gemm.operands);
    describe(b_, gemm.b, gemm.operands);
    describe(c_, gemm.c, gemm.results);
  }

  // The first choice of cuBLASLt's heuristic, which times nothing and so always gives the same. It can take
  // longer than the product, so its answers are kept.
  Algorithm algorithm() {
    constexpr size_t kMostKept = 4096;
    static std::mutex mutex;
    static std::unordered_map<Gemm, Algorithm, GemmHash> kept;
    const std::lock_guard lock(mutex);
    if (const auto found = kept.find(gemm_); found != kept.end()) return found->second;
    if (kept.size() == kMostKept) kept.clear();
    return kept[gemm_] = ask_for_algorithm();
  }

  void launch(const Queue& queue, const MatmulProblem& problem, std::byte* workspace) {
    const auto scale = static_cast<float>(problem.scale);
    const float zero = 0;
    const void* alpha = problem.keeps_out ? problem.scales.data : &scale;
    const void* beta = problem.keeps_out ? problem.keeps_out : &zero;
    const cublasLtMatmulHeuristicResult_t choice = algorithm().value();
    cublas_.check(cublas_.multiply(cublas_.handle, &operation_, alpha, problem.y, &a_, problem.x, &b_, beta,
                                   problem.out, &c_, problem.out, &c_, &choice.algo, workspace,
                                   choice.workspaceSize, queue.stream));
  }

 private:
  template <class Setter, class Descriptor, class Attribute, class Value>
  void set(Setter setter, Descriptor& descriptor, Attribute attribute, Value value) const {
    cublas_.check(setter(&descriptor, attribute, &value, sizeof value));
  }

  void describe(cublasLtMatrixLayoutOpaque_t& layout, const Stored& matrix, DType dtype) const {
    cublas_.check(cublas_.init_layout(&layout, sizeof layout, type_of(dtype), matrix.length, matrix.lines,
                                      matrix.pitch));
    set(cublas_.set_layout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, gemm_.batches);
    set(cublas_.set_layout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }

  Algorithm ask_for_algorithm() {
    cublasLtMatmulPreferenceOpaque_t preference{};
    cublas_.check(cublas_.init_preference(&preference, sizeof preference));
    const auto prefer = [&](auto attribute, auto value) {
      set(cublas_.set_preference, preference, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    const uint64_t shunned = CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F |
                             (gemm_.may_use_tf32 ? 0 : CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32);
    prefer(CUBLASLT_MATMUL_PREF_IMPL_MASK, ~shunned);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(gemm_.a, gemm_.operands));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(gemm_.b, gemm_.operands));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(gemm_.c, gemm_.results));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(gemm_.c, gemm_.results));
    cublasLtMatmulHeuristicResult_t choice{};
    int found = 0;
    const cublasStatus_t status = cublas_.choose_algorithm(cublas_.handle, &operation_, &a_, &b_, &c_, &c_,
                                                           &preference, 1, &choice, &found);
    return status == CUBLAS_STATUS_SUCCESS && found > 0 ? Algorithm(choice) : std::nullopt;
  }

  // Of both ends of every line, in bytes. Told more, cuBLASLt reads whole vectors past the last line.
  static uint32_t alignment(const Stored& matrix, DType dtype) {
    const int64_t bits = (matrix.batch_stride | matrix.length) * size_of(dtype) | kVectorBytes;
    return bits & -bits;
  }

  const Cublas& cublas_;
  Gemm gemm_;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t a_{};
  cublasLtMatrixLayoutOpaque_t b_{};
  cublasLtMatrixLayoutOpaque_t c_{};
};

}  // namespace

std::optional<size_t> cublas_workspace(const MatmulProblem& problem, const DeviceInfo& device) {
  const std::optional<Gemm> gemm = as_gemm(problem, device.index);
  if (!gemm) return std::nullopt;
  const DeviceScope scope(device.index);
  const Cublas* cublas = find_cublas();
  const Algorithm algorithm = cublas ? Call(*cublas, *gemm).algorithm() : std::nullopt;
  return algorithm ? std::optional(algorithm->workspaceSize) : std::nullopt;
}

void launch_cublas(const Queue& queue, const MatmulProblem& problem, std::byte* workspace) {
  const int device = queue.device.index;
  Call(*find_cublas(), as_gemm(problem, device).value()).launch(queue, problem, workspace);
}

}  // namespace seqkern::cuda::matmul
