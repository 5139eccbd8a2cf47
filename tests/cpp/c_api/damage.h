#pragma once

#include "c_api/choices.h"
#include "seqkern/seqkern_c.h"

namespace seqkern::test {

// Damages a valid call's layouts and integers in a few places, plans it, and runs it if it is accepted and
// small. Returns the last status.
seqkern_status try_damaged_call(Choices& choices);

}  // namespace seqkern::test
