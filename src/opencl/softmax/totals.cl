// From each work-item's sums to those of whole rows, in a fixed order. The includer defines HAS_PEAK.
#include "softmax/share.cl"

// A number for each row of a vector.
#if ACROSS
typedef real4 Rows;
#define sum_by_row(values) (values)
#define peak_by_row(values) (values)
#else
typedef real Rows;
INLINE real sum_by_row(real4 values) { return (values.x + values.y) + (values.z + values.w); }
INLINE real peak_by_row(real4 values) { return fmax(fmax(values.x, values.y), fmax(values.z, values.w)); }
#endif

// The backward's is a plain sum. The forward's is the sum of 2^(slope * (x - peak)) less the 1 of the peak
// itself, beside which small terms would be lost to the logarithm. No peak is -inf, so no two differ by NaN.
typedef struct {
  Rows peak, sum;
} Summary;

INLINE Summary of_nothing(void) {
  const Summary nothing = {(Rows)(-REAL_MAX), (Rows)(-HAS_PEAK)};
  return nothing;
}

INLINE Summary of_both(Summary a, Summary b, real slope) {
  Summary both = {a.peak, a.sum + b.sum};
  if (HAS_PEAK) {
    const Rows weight = power_of_2(-fabs(a.peak - b.peak) * slope);
    both.peak = fmax(a.peak, b.peak);
    both.sum = ((a.peak >= b.peak ? b.sum : a.sum) + 1) * weight + (a.peak >= b.peak ? a.sum : b.sum);
  }
  return both;
}

#if HAS_PTX
DEFINE_SHUFFLE(shuffled, Rows)
#endif

// Over the axis lanes of each row. The whole group calls it. No barrier is in a loop, which CPUs' compilers
// are slow at.
INLINE Summary over_lanes(Summary own, real slope, const Plan* plan, const Share* share,
                          local Summary* lines) {
  int merged_bits = 0;
#if HAS_PTX
  const int first_bit = ACROSS || plan->rows_first ? plan->row_lane_bits : 0;
  NO_UNROLL for (; merged_bits < min(plan->axis_lane_bits, 5 - first_bit); ++merged_bits) {
    const int mask = 1 << (first_bit + merged_bits);
    const Summary other = {HAS_PEAK ? shuffled(own.peak, mask) : own.peak, shuffled(own.sum, mask)};
    own = of_both(own, other, slope);
  }
  if (merged_bits == plan->axis_lane_bits) return own;
#endif
  // A line for each summary of a row that is left. The first few lines gather the others, and all read those.
  const int count = 1 << (plan->axis_lane_bits - merged_bits);
  const int leaders = 1 << (plan->axis_lane_bits - merged_bits) / 2;
  const int line = share->axis_lane >> merged_bits;
  const bool owns_line = line << merged_bits == share->axis_lane;
  local Summary* column = lines + share->row_lane;
  if (owns_line) column[line << plan->row_lane_bits] = own;
  sync_group();
  if (owns_line && line < leaders) {
    NO_UNROLL for (int other = line + leaders; other < count; other += leaders) {
      own = of_both(own, column[other << plan->row_lane_bits], slope);
    }
    column[line << plan->row_lane_bits] = own;
  }
  sync_group();
  own = column[0];
  NO_UNROLL for (int other = 1; other < leaders; ++other) {
    own = of_both(own, column[other << plan->row_lane_bits], slope);
  }
  return own;
}

// The totals of the work-item's rows, or under PHASE_SUMMARISE their part's, which go to the workspace.
INLINE Summary total_of(Summary own, real slope, const Plan* plan, const Share* share,
                        global Summary* workspace, local Summary* lines) {
  global Summary* parts = workspace + ((share->tile << plan->row_lane_bits) + share->row_lane) * plan->parts;
  if (plan->phase == PHASE_FINISH) {
    NO_UNROLL for (int part = share->axis_lane; part < plan->parts; part += 1 << plan->axis_lane_bits) {
      own = of_both(own, parts[part], slope);
    }
  }
  const Summary total = over_lanes(own, slope, plan, share, lines);
  if (plan->phase == PHASE_SUMMARISE && share->axis_lane == 0) parts[share->part] = total;
  return total;
}
