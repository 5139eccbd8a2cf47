// A GPU's block reads keys for the rows of one item. So items that share their keys and values are made the
// rows of one, which reads them once.
#pragma once

#include "backend/attention_problem.h"

namespace seqkern {

// Returns the problem as it is where that would change the result or gain nothing. The choice reads no data.
AttentionProblem with_items_as_rows(const AttentionProblem& problem);

}  // namespace seqkern
