// Packs the lanes that a comparison has chosen.
#pragma once

#include "cpu/simd/shuffle.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Writes `first` plus the number of each lane in which `values` reaches `least`, and returns how many there
// are. `target` has room for all lanes.
template <class V>
SEQKERN_HOST_INLINE int list_lanes_from(V values, V least, int32_t first, int32_t* target) {
  if (!any(values >= least)) return 0;
  int count = 0;
  unroll<kLanes<Element<V>>>([&](int lane) {
    target[count] = first + lane;
    count += values[lane] >= least[lane];
  });
  return count;
}

#ifdef SEQKERN_SIMD_AVX512
SEQKERN_HOST_INLINE int list_lanes_from(F32 values, F32 least, int32_t first, int32_t* target) {
  const __mmask16 chosen = _mm512_cmp_ps_mask(values, least, _CMP_GE_OQ);
  const auto lanes = bits_as<__m512i>(lane_numbers<int32_t>() + first);
  store(target, bits_as<I32>(_mm512_mask_compress_epi32(lanes, chosen, lanes)));
  return __builtin_popcount(chosen);
}
#endif

}  // namespace seqkern::cpu::SEQKERN_ISA
