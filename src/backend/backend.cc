#include "backend/backend.h"

#include "core/checker.h"

namespace seqkern {

void Backend::lacks(const char* operator_name) const {
  Checker{operator_name}.fail<BackendError>("the back end of ", device(), " lacks this operator");
}

}  // namespace seqkern
