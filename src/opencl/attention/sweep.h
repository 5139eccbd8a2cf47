// Attention and Longformer, forward and backward, are a few sweeps over tiles of scores. See walk.cl.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

#include "backend/longformer_problem.h"
#include "opencl/attention/mask_map.h"
#include "opencl/attention/tiling.h"
#include "opencl/queue.h"

namespace seqkern::opencl::attention {

enum class Quantity : uint8_t { kOut, kTerms, kDq, kDk, kDv };

constexpr int role_set(std::initializer_list<TokenRole> roles) {
  int set = 0;
  for (const TokenRole role : roles) set |= 1 << static_cast<int>(role);
  return set;
}

// Which tokens take part. In plain attention all are ordinary. A row of any other role gets zeros.
struct Selection {
  int row_roles = role_set({TokenRole::kOrdinary});
  bool gathers_rows = false;  // The rows are the global tokens alone, and see past the band.
  int band_roles = role_set({TokenRole::kOrdinary});
  bool gathers_columns = false;  // The global tokens follow the band.
};

// It refers to its problem. One for kTerms has no result, but refines the queries' terms.
struct Sweep {
  const AttentionInputs* inputs;
  Quantity quantity;
  HeadsView result;
  HeadsView lse = {};        // Of the forward.
  ConstHeadsView dout = {};  // Of the backward.
  Selection selection = {};
  int64_t compact_rows = -1;  // If not negative, q and dq have this many rows: one for each global token.
  bool accumulates = false;   // Adds to what the result holds.
  HeadsView remainder = {};   // Of the forward.

  bool rows_are_keys() const { return quantity == Quantity::kDk || quantity == Quantity::kDv; }
};

// What the sweeps of one call find on the device. All but the partial results may be absent.
struct Prepared {
  VectorView q_offsets;
  VectorView kv_lengths;
  VectorView q_starts;
  VectorView kv_starts;
  VectorView sinks;
  KeyStore store;
  MaskMaps maps;
  float* scales;
  float* query_terms;
  int32_t* token_index;
  int32_t* packed_workers;
  float* partials;
};

// The elements of the last two of those that the sweeps need. They use them in turn.
struct Scratch {
  int64_t packed_workers = 0;
  int64_t partials = 0;
};

Scratch scratch_of(std::span<const Sweep> sweeps, const DeviceInfo& device);
void launch_sweep(const Queue& queue, const Sweep& sweep, const Prepared& prepared);

}  // namespace seqkern::opencl::attention
