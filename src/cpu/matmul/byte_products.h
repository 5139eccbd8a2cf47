// The instructions for 8-bit products, which a processor may lack although it has their instruction set.
#pragma once

namespace seqkern::cpu {

// AVX-512 VNNI, or Arm's dot product extension.
bool has_byte_products();

// AMX-INT8.
bool has_byte_tiles();

}  // namespace seqkern::cpu
