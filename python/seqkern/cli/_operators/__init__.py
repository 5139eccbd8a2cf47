"""One module for each operator, with `demos()` that yields `Demo`s and `benchmarks()` that yields `Row`s."""

from seqkern.cli._operators import attention, ctc, linear_cross_entropy, longformer, matmul, models, softmax

OPERATORS = (models, attention, longformer, matmul, softmax, linear_cross_entropy, ctc)
