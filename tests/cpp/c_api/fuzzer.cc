// libFuzzer's entry. Whatever the layouts, a call is served or refused, and stays inside its memory.
#include <cstdlib>

#include "c_api/damage.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  seqkern::test::Choices choices(0, {bytes, size});
  if (seqkern::test::try_damaged_call(choices) == SEQKERN_INTERNAL_ERROR) std::abort();
  return 0;
}
