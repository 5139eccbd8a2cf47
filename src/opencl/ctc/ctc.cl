// The kernels of CTC that no type specialises.
#include "ctc/align.cl"
#include "ctc/decode.cl"
#include "ctc/emissions.cl"
#include "ctc/finish.cl"
#include "ctc/labels.cl"
#include "ctc/recursion.cl"
