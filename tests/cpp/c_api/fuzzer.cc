// libFuzzer's entry. Whatever the layouts or the ARPA file, a call is served or refused within its memory.
#include <cstdlib>

#include "c_api/damage.h"
#include "c_api/damaged_model.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  seqkern::test::Choices choices(0, {bytes, size});
  const auto attempt = choices.one_in(4) ? seqkern::test::try_damaged_model : seqkern::test::try_damaged_call;
  if (attempt(choices) == SEQKERN_INTERNAL_ERROR) std::abort();
  return 0;
}
