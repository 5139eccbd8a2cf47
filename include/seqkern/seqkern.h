// The whole C++ interface.
#pragma once

#include "seqkern/attention.h"
#include "seqkern/beam_search.h"
#include "seqkern/context.h"
#include "seqkern/ctc.h"
#include "seqkern/dropout.h"
#include "seqkern/error.h"
#include "seqkern/linear_cross_entropy.h"
#include "seqkern/longformer.h"
#include "seqkern/matmul.h"
#include "seqkern/opencl.h"
#include "seqkern/plan.h"
#include "seqkern/softmax.h"
#include "seqkern/tensor.h"
