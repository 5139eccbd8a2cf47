#include "cuda/matmul/packing.h"

#include "core/integers.h"
#include "cuda/matmul/families.h"

namespace seqkern::cuda::matmul {
namespace {

// With the sums of a split this stays under 64 MiB.
constexpr int64_t kMostBytes = 40 << 20;
// A piece has whole tiles of any kernel if it can. Either way it starts aligned.
constexpr int64_t kTileLines = 256;
constexpr int64_t kLeastLines = 64;

// Gives x the strides of its copy, and returns the copy's bytes.
int64_t lay_out_x(MatmulProblem& problem) {
  const int64_t size = size_of(problem.x_dtype);
  problem.k.stride.x = 1;
  problem.m.stride.x = round_up(problem.k.size, kVectorBytes / size);
  int64_t elements = problem.m.size * problem.m.stride.x;
  for (MatmulAxes* axes : {&problem.sums, &problem.batches}) {
    for (int index = axes->rank - 1; index >= 0; --index) {
      MatmulAxis& axis = axes->axes[index];
      if (axis.stride.x == 0) continue;
      axis.stride.x = elements;
      elements *= axis.size;
    }
  }
  return round_up(elements * size, kWorkspaceAlignment);
}

int64_t size_of_copies(const MatmulProblem& problem, Packing packing) {
  return (packing.x ? packed_size(problem) : 0) + (packing.y ? packed_size(problem.transposed()) : 0);
}

// Halves batch axes first, because cutting m or n makes each piece read all of the other operand.
std::optional<MatmulProblem> first_piece(MatmulProblem piece, Packing packing) {
  const auto fits = [&] { return size_of_copies(piece, packing) <= kMostBytes; };
  for (MatmulAxis& axis : piece.batches.axes) {
    const bool is_copied = (packing.x && axis.stride.x != 0) || (packing.y && axis.stride.y != 0);
    while (is_copied && axis.size > 1 && !fits()) axis.size = ceil_div(axis.size, 2);
  }
  while (!fits()) {
    const bool cuts_m = !packing.y || (packing.x && piece.m.size > piece.n.size);
    int64_t& size = cuts_m ? piece.m.size : piece.n.size;
    if (size <= kLeastLines) return std::nullopt;
    size = round_up(ceil_div(size, 2), size > kTileLines ? kTileLines : kLeastLines);
  }
  return piece;
}

// Empty after the last.
std::optional<MatmulProblem> piece_at(MatmulProblem piece, const MatmulProblem& first, int64_t index) {
  const auto cut = [&](MatmulAxis& axis, int64_t length, bool is_scaled) {
    const int64_t pieces = ceil_div(axis.size, length);
    const int64_t start = index % pieces * length;
    index /= pieces;
    axis.size = lesser(length, axis.size - start);
    piece.x = static_cast<const std::byte*>(piece.x) + start * axis.stride.x * size_of(piece.x_dtype);
    piece.y = static_cast<const std::byte*>(piece.y) + start * axis.stride.y * size_of(piece.y_dtype);
    piece.out = static_cast<std::byte*>(piece.out) + start * axis.stride.out * size_of(piece.out_dtype);
    if (is_scaled && piece.scales) {
      piece.scales.data = static_cast<const float*>(piece.scales.data) + start * piece.scales.stride;
    }
  };
  cut(piece.n, first.n.size, piece.scaled_axis == ScaledAxis::kN);
  cut(piece.m, first.m.size, piece.scaled_axis == ScaledAxis::kM);
  for (int axis = piece.batches.rank - 1; axis >= 0; --axis) {
    cut(piece.batches.axes[axis], first.batches.axes[axis].size, false);
  }
  return index == 0 ? std::optional(piece) : std::nullopt;
}

// Returns the problem on the copy of its x, and moves `memory` past that.
MatmulProblem with_packed_x(const Queue& queue, const MatmulProblem& problem, std::byte*& memory) {
  MatmulProblem packed = problem;
  packed.x = memory;
  memory += lay_out_x(packed);
  pack_x(queue, problem, packed);
  if (scales_terms(problem)) packed.scales = {};
  return packed;
}

}  // namespace

int64_t packed_size(const MatmulProblem& problem) {
  MatmulProblem packed = problem;
  return lay_out_x(packed);
}

std::optional<size_t> packed_workspace(const MatmulProblem& problem, const DeviceInfo& device,
                                       Packing packing,
                                       size_t (*kernel_workspace)(const MatmulProblem&, const DeviceInfo&)) {
  const std::optional<MatmulProblem> first = first_piece(problem, packing);
  if (!first) return std::nullopt;
  const bool is_cut = size_of_copies(problem, packing) > kMostBytes;
  return size_of_copies(*first, packing) +
         (is_cut ? DepthSplit::kMostBytes : kernel_workspace(problem, device));
}

void launch_packed(const Queue& queue, const MatmulProblem& problem, std::byte* workspace, Packing packing,
                   Launcher<MatmulProblem> launch_kernel) {
  const MatmulProblem first = first_piece(problem, packing).value_or(problem);
  for (int64_t index = 0; const std::optional<MatmulProblem> next = piece_at(problem, first, index);
       ++index) {
    std::byte* memory = workspace;
    MatmulProblem piece = *next;
    if (packing.y) piece = with_packed_x(queue, piece.transposed(), memory).transposed();
    if (packing.x) piece = with_packed_x(queue, piece, memory);
    launch_kernel(queue, piece, memory);
  }
}

}  // namespace seqkern::cuda::matmul
