#include "backend/workspace.h"

#include "core/out_of_memory.h"

namespace seqkern {

void WorkspaceCarver::throw_too_large() {
  throw OutOfMemory("the call needs a workspace of more than 2^62 bytes");
}

}  // namespace seqkern
