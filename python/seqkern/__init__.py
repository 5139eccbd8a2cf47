"""Fast sequence-model kernels for NumPy, PyTorch, JAX and other DLPack arrays."""

from seqkern import _native
from seqkern._attention import (
    AttentionBiasGradients,
    AttentionGradients,
    attention,
    attention_backward,
    merge_attention,
)
from seqkern._beam_search import CtcBeamStream, CtcHypothesis, NgramModel, ctc_beam_search
from seqkern._block_mask import BlockMask
from seqkern._ctc import SparseLabels, ctc_align, ctc_greedy_decode, ctc_loss
from seqkern._dropout import Dropout
from seqkern._linear_cross_entropy import (
    LinearCrossEntropyGradients,
    linear_cross_entropy,
    linear_cross_entropy_backward,
)
from seqkern._longformer import LongformerGradients, longformer_attention, longformer_attention_backward
from seqkern._matmul import MatmulBiasGradients, MatmulGradients, matmul, matmul_backward
from seqkern._settings import (
    CudaDevice,
    OpenClDevice,
    backends,
    cpu_isas,
    cuda_devices,
    cuda_paths,
    get_cpu_isa,
    get_num_threads,
    get_opencl_device,
    opencl_devices,
    set_cpu_isa,
    set_cuda_path,
    set_num_threads,
    set_opencl_device,
    set_opencl_limits,
)
from seqkern._softmax import log_softmax, softmax, softmax_backward
from seqkern._softmax_options import Binary, Blocked, Eltwise, Sum

__version__: str = _native.version

__all__ = [
    "AttentionBiasGradients",
    "AttentionGradients",
    "Binary",
    "BlockMask",
    "Blocked",
    "CtcBeamStream",
    "CtcHypothesis",
    "CudaDevice",
    "Dropout",
    "Eltwise",
    "LinearCrossEntropyGradients",
    "LongformerGradients",
    "MatmulBiasGradients",
    "MatmulGradients",
    "NgramModel",
    "OpenClDevice",
    "SparseLabels",
    "Sum",
    "attention",
    "attention_backward",
    "backends",
    "cpu_isas",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy_decode",
    "ctc_loss",
    "cuda_devices",
    "cuda_paths",
    "get_cpu_isa",
    "get_num_threads",
    "get_opencl_device",
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "log_softmax",
    "longformer_attention",
    "longformer_attention_backward",
    "matmul",
    "matmul_backward",
    "merge_attention",
    "opencl_devices",
    "set_cpu_isa",
    "set_cuda_path",
    "set_num_threads",
    "set_opencl_device",
    "set_opencl_limits",
    "softmax",
    "softmax_backward",
]
