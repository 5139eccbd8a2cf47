"""Each operator's options. The native module finds them here by name, and `_torch` derives its schemas from them."""

from seqkern._options import Kind, Option, Table

_BACKEND = Option("backend", Kind.TEXT)

ATTENTION = Table(
    "attention",
    # A float32 mask is accepted with any type, and its lowest values would become infinite.
    Option("mask", Kind.ARRAY, has_gradient=True, autocast="unless float32"),
    Option("scale", Kind.REALS, has_gradient=True),
    Option("softcap", Kind.REAL),
    Option("causal", Kind.FLAG),
    Option("window", Kind.WINDOW),
    Option("q_offset", Kind.POSITIONS),
    Option("kv_lengths", Kind.INTEGERS),
    _BACKEND,
    Option("dropout", Kind.DROPOUT),
    added=[
        Option("q_starts", Kind.INTEGERS),
        Option("kv_starts", Kind.INTEGERS),
        Option("pages", Kind.ROWS, forward_only=True),
        Option("batch_invariant", Kind.FLAG, default=False),
        Option("mask_block", Kind.SIZES),  # A BlockMask's size. Its `visible` is the mask.
        Option("k_scale", Kind.REALS),
        Option("v_scale", Kind.REALS),
        Option("distance_bias", Kind.ARRAY, has_gradient=True, autocast="unless float32"),
        Option("sinks", Kind.REAL_VECTOR, has_gradient=True, autocast="unless float32"),
    ],
    computed=("mask", "distance_bias", "sinks"),
)

LONGFORMER = Table(
    "longformer_attention",
    Option("global_q", Kind.ARRAY, has_gradient=True, autocast="always"),
    Option("global_k", Kind.ARRAY, has_gradient=True, autocast="always"),
    Option("global_v", Kind.ARRAY, has_gradient=True, autocast="always"),
    Option("mask", Kind.ROWS, has_gradient=True),
    Option("is_global", Kind.ROWS),
    Option("window", Kind.INTEGER, required=True),
    Option("compact_global_q", Kind.FLAG),
    Option("scale", Kind.REAL),
    _BACKEND,
    Option("dropout", Kind.DROPOUT),
    computed=("global_q", "global_k", "global_v"),
)

SOFTMAX = Table(
    "softmax",
    Option("logit_scale", Kind.REALS, has_gradient=True, default=1.0),
    Option("src_scale", Kind.REALS, has_gradient=True, default=1.0),
    Option("dst_scale", Kind.REALS, has_gradient=True, default=1.0),
    Option("post_ops", Kind.POST_OPS, default=()),
    Option("axis", Kind.AXIS, default=-1),
    Option("log", Kind.FLAG),
    Option("inf_as_zero", Kind.FLAG, default=False),
    Option("dtype", Kind.DTYPE),
    Option("blocked", Kind.BLOCKED),
    _BACKEND,
    Option("dropout", Kind.MASKED_DROPOUT),
)

MATMUL_BACKWARD = Table(
    "matmul_backward",
    Option("scale", Kind.FACTORS, has_gradient=True, default=1.0),
    Option("trans_x", Kind.FLAG),
    Option("trans_y", Kind.FLAG),
    _BACKEND,
)
MATMUL = Table(
    "matmul",
    *MATMUL_BACKWARD.rows,
    Option("dtype", Kind.INTEGER),
    added=[
        Option("bias", Kind.REAL_VECTOR, has_gradient=True),
        Option("x_zero_point", Kind.OFFSET, default=0),
        Option("y_zero_point", Kind.OFFSETS, default=0),
        Option("out_zero_point", Kind.OFFSET, default=0),
    ],
)

_LABELS = Option("labels", Kind.ROWS, required=True), Option("label_lengths", Kind.ROWS), Option("indices", Kind.ROWS)
_FRAMES = Option("input_lengths", Kind.ROWS), Option("blank", Kind.INTEGER, required=True, default=-1), _BACKEND

CTC_LOSS = Table(
    "ctc_loss",
    *_LABELS,
    *_FRAMES,
    Option("collapse_repeated", Kind.FLAG),
    Option("merge_repeated", Kind.FLAG, default=True),
    Option("infeasible", Kind.TEXT, required=True, default="error"),
    Option("return_grad", Kind.FLAG),
    added=[Option("normalize", Kind.OPTIONAL_FLAG, default=True)],
)
CTC_ALIGN = Table("ctc_align", *_LABELS, *_FRAMES, added=[Option("normalize", Kind.FLAG, default=True)])
CTC_GREEDY_DECODE = Table("ctc_greedy_decode", *_FRAMES, Option("merge_repeated", Kind.FLAG, default=True))

LINEAR_CROSS_ENTROPY = Table(
    "linear_cross_entropy",
    Option("bias", Kind.ARRAY, has_gradient=True, autocast="unless float32"),
    Option("labels", Kind.ROWS, required=True),
    Option("logit_scale", Kind.REAL, required=True, default=1.0),
    Option("softcap", Kind.REAL),
    Option("label_smoothing", Kind.REAL, required=True, default=0.0),
    Option("ignore_index", Kind.INTEGER, required=True, default=-100),
    Option("reduction", Kind.TEXT, required=True, default="mean"),
    _BACKEND,
)
