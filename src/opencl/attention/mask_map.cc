#include "opencl/attention/mask_map.h"

#include "core/integers.h"

namespace seqkern::opencl::attention {
namespace {

// A tile of 64 x 128 scores has eight cells.
constexpr int64_t kCellTokens = 32;

// The mask's elements along the queries or the keys.
struct Axis {
  int32_t elements;
  int32_t cell_elements;
  int32_t cell_tokens;
  int32_t cells;

  Axis(int64_t tokens, int64_t stride, int64_t block_size) {
    const int64_t element_tokens = stride == 0 ? tokens : block_size;
    elements = static_cast<int32_t>(ceil_div(tokens, element_tokens));
    cell_elements = static_cast<int32_t>(greater(kCellTokens / element_tokens, 1));
    cell_tokens = static_cast<int32_t>(cell_elements * element_tokens);
    cells = static_cast<int32_t>(ceil_div(elements, cell_elements));
  }
};

struct Cells {
  int64_t heads;
  int64_t matrices;
  Axis queries;
  Axis keys;

  explicit Cells(const AttentionInputs& inputs)
      : heads(inputs.mask.head_stride == 0 ? 1 : inputs.q_heads),
        matrices(inputs.mask.batch_stride == 0 ? heads : heads * inputs.batch),
        queries(inputs.q_len, inputs.mask.token_stride, inputs.mask_queries),
        keys(inputs.k_len, inputs.mask.channel_stride, inputs.mask_keys) {}
};

// As in survey_mask.cl.
struct Survey {
  int64_t cells;
  int32_t heads;
  int32_t rows, columns, cell_rows, cell_columns;  // In elements.
  int32_t is_aligned;  // Each row of a cell is in one piece from a multiple of 16 bytes.
};

}  // namespace

MaskMaps take_mask_maps(const AttentionInputs& inputs, bool is_backward, WorkspaceCarver& carver) {
  if (!inputs.mask) return {};
  const Cells cells(inputs);
  const auto take = [&](const Axis& rows, const Axis& columns, bool is_wanted) {
    const auto line_words = static_cast<int32_t>(ceil_div(columns.cells, sizeof(uint64_t)));
    return MaskMap{
        is_wanted ? carver.take<uint64_t>(cells.matrices, int64_t{rows.cells} * line_words) : nullptr,
        {rows.cell_tokens, columns.cell_tokens, rows.cells, line_words}};
  };
  return {take(cells.queries, cells.keys, true), take(cells.keys, cells.queries, is_backward)};
}

void survey_mask(const Queue& queue, const AttentionInputs& inputs, const MaskMaps& maps) {
  constexpr int kGroupSize = OpenClOptions::kLeastGroupSize;
  const ConstHeadsView& mask = inputs.mask;
  if (!mask) return;
  const Cells cells(inputs);
  const int64_t steps = mask.batch_stride | mask.head_stride | mask.token_stride | cells.keys.cell_elements;
  const Survey survey{.cells = cells.matrices * cells.queries.cells * cells.keys.cells,
                      .heads = static_cast<int32_t>(cells.heads),
                      .rows = cells.queries.elements,
                      .columns = cells.keys.elements,
                      .cell_rows = cells.queries.cell_elements,
                      .cell_columns = cells.keys.cell_elements,
                      .is_aligned = mask.channel_stride == 1 && steps % (16 / mask.element_size) == 0 &&
                                    reinterpret_cast<uintptr_t>(mask.data) % 16 == 0};
  queue.launch(Program("attention/survey_mask.cl"), "survey_mask",
               {ceil_div(survey.cells, kGroupSize), kGroupSize}, mask, survey, maps.by_queries.words,
               maps.by_queries.shape, maps.by_keys.words, maps.by_keys.shape);
}

}  // namespace seqkern::opencl::attention
