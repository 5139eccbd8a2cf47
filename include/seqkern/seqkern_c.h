/* The C interface, for C99 and later. docs/c.md explains it; the C++ headers beside this one describe each
 * tensor and option under the same name.
 *
 * Structs of tensors and options start with their size, so that they can grow. Start tensors from
 * {sizeof(the struct)}, and options from their SEQKERN_*_OPTIONS. A null pointer is something left out. */
#pragma once

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */

#include <stddef.h>
#include <stdint.h>

#include "seqkern/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Errors */

typedef enum seqkern_status {
  SEQKERN_OK,
  SEQKERN_VALUE_ERROR,
  SEQKERN_TYPE_ERROR,
  SEQKERN_BACKEND_ERROR,
  SEQKERN_OUT_OF_MEMORY,
  SEQKERN_INTERNAL_ERROR
} seqkern_status;

/** The message of this thread's latest failure, valid until its next one. Empty before the first. */
SEQKERN_API const char* seqkern_last_error(void);

/** As in "0.1.0". */
SEQKERN_API const char* seqkern_version(void);

/* Tensors */

enum {
  SEQKERN_BOOL,
  SEQKERN_I8,
  SEQKERN_U8,
  SEQKERN_I16,
  SEQKERN_U16,
  SEQKERN_I32,
  SEQKERN_U32,
  SEQKERN_I64,
  SEQKERN_U64,
  SEQKERN_F16,
  SEQKERN_BF16,
  SEQKERN_F32,
  SEQKERN_F64,
  SEQKERN_F8E4M3 /**< float8_e4m3fn, for attention's keys and values only */
};

#define SEQKERN_MAX_RANK 8

/** A view of the caller's memory. Strides count elements, and may be zero or negative. */
typedef struct seqkern_tensor {
  void* data; /**< The element whose indices are all zero. Inputs are not written. */
  int32_t dtype;
  int32_t rank;
  int32_t on_host; /**< For small inputs such as lengths. If 0, it is on the context's device. */
  int64_t shape[SEQKERN_MAX_RANK];
  int64_t strides[SEQKERN_MAX_RANK];
} seqkern_tensor;

/** Row-major and without gaps. */
SEQKERN_API seqkern_status seqkern_tensor_dense(void* data, int32_t dtype, int32_t rank, const int64_t* shape,
                                                seqkern_tensor* result);

/** In `shape`, 0 keeps that axis's size and one -1 is inferred. `result` may be `tensor`, here and below. */
SEQKERN_API seqkern_status seqkern_tensor_reshape(const seqkern_tensor* tensor, int32_t rank,
                                                  const int64_t* shape, seqkern_tensor* result);
SEQKERN_API seqkern_status seqkern_tensor_permute(const seqkern_tensor* tensor, int32_t rank,
                                                  const int64_t* axes, seqkern_tensor* result);

/* Contexts */

typedef struct seqkern_context seqkern_context;

/** Calls body(closure, i) once for each i in [0, count), on any threads, and returns when all calls have. */
typedef void (*seqkern_parallel_for)(void* pool, int count, void (*body)(void* closure, int index),
                                     void* closure);

typedef struct seqkern_cpu_options {
  size_t struct_size;
  int32_t threads;
  const char* max_isa; /**< A name, as in SEQKERN_CPU_ISA. */
  seqkern_parallel_for parallel_for;
  void* pool;
} seqkern_cpu_options;

/* clang-format off */
#define SEQKERN_CPU_OPTIONS {sizeof(seqkern_cpu_options), 0, NULL, NULL, NULL}
/* clang-format on */

/** `stream` is a cudaStream_t and `queue` an in-order cl_command_queue. Both stay the caller's. */
SEQKERN_API seqkern_status seqkern_context_create_cpu(const seqkern_cpu_options* options,
                                                      seqkern_context** context);
SEQKERN_API seqkern_status seqkern_context_create_cuda(int32_t device, void* stream,
                                                       seqkern_context** context);
SEQKERN_API seqkern_status seqkern_context_create_opencl(void* queue, seqkern_context** context);

/** The context's plans stay usable. Each destroy function ignores null. */
SEQKERN_API void seqkern_context_destroy(seqkern_context* context);

/** Gives a cl_mem an address for tensors and workspaces, which may be offset but not read or written. */
typedef struct seqkern_opencl_buffer seqkern_opencl_buffer;
SEQKERN_API seqkern_status seqkern_opencl_buffer_create(void* queue, void* memory,
                                                        seqkern_opencl_buffer** buffer);
SEQKERN_API void* seqkern_opencl_buffer_data(const seqkern_opencl_buffer* buffer);
SEQKERN_API void seqkern_opencl_buffer_destroy(seqkern_opencl_buffer* buffer);

/* Plans
 *
 * An operator's `create` checks the layouts and picks a kernel; the addresses may be null, and null options
 * are the defaults. Its `run` takes tensors of the same layouts, and may be called from several threads. */

typedef struct seqkern_plan seqkern_plan;

SEQKERN_API size_t seqkern_plan_workspace_size(const seqkern_plan* plan);
SEQKERN_API size_t seqkern_plan_workspace_alignment(const seqkern_plan* plan);
SEQKERN_API const char* seqkern_plan_kernel_name(const seqkern_plan* plan);
SEQKERN_API void seqkern_plan_destroy(seqkern_plan* plan);

/** Each address that is given, on the context's device, is read at every run in place of its number. */
typedef struct seqkern_dropout {
  float p;
  uint64_t seed;
  uint64_t offset;
  const float* p_address;
  const uint64_t* seed_address;
  const uint64_t* offset_address;
} seqkern_dropout;

/* Attention */

typedef struct seqkern_attention_options {
  size_t struct_size;
  const double* scale;
  double softcap;
  int32_t causal;
  const int64_t* window_left;
  const int64_t* window_right;
  const int64_t* q_offset;
  const seqkern_dropout* dropout;
  int32_t deterministic;
  int64_t q_offset_last;
  int32_t batch_invariant;
  const int64_t *mask_block_queries, *mask_block_keys; /**< Null is 1. */
  const double *k_scale, *v_scale;
} seqkern_attention_options;

/* clang-format off */
#define SEQKERN_ATTENTION_OPTIONS \
  {sizeof(seqkern_attention_options), NULL, 0, 0, NULL, NULL, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL}
/* clang-format on */

typedef struct seqkern_attention_tensors {
  size_t struct_size;
  const seqkern_tensor *q, *k, *v, *out;
  const seqkern_tensor *lse, *mask, *scale, *q_offset, *kv_lengths;   /**< Optional */
  const seqkern_tensor *out_remainder, *q_starts, *kv_starts, *pages; /**< Optional */
  const seqkern_tensor *k_scale, *v_scale, *distance_bias, *sinks;    /**< Optional */
} seqkern_attention_tensors;

typedef struct seqkern_attention_backward_tensors {
  size_t struct_size;
  const seqkern_tensor *dout, *q, *k, *v, *out, *lse;
  const seqkern_tensor *dlse, *dq, *dk, *dv, *dmask, *mask, *scale, *q_offset, *kv_lengths; /**< Optional */
  const seqkern_tensor *out_remainder, *q_starts, *kv_starts;                               /**< Optional */
  const seqkern_tensor *distance_bias, *sinks, *ddistance_bias, *dsinks;                    /**< Optional */
} seqkern_attention_backward_tensors;

typedef struct seqkern_merge_attention_tensors {
  size_t struct_size;
  size_t count;
  const seqkern_tensor *outs, *lses; /**< Arrays of `count` */
  const seqkern_tensor *out, *lse;
} seqkern_merge_attention_tensors;

SEQKERN_API seqkern_status seqkern_attention_create(const seqkern_context* context,
                                                    const seqkern_attention_tensors* layouts,
                                                    const seqkern_attention_options* options,
                                                    seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_attention_run(const seqkern_plan* plan,
                                                 const seqkern_attention_tensors* tensors, void* workspace,
                                                 size_t workspace_size);

SEQKERN_API seqkern_status seqkern_attention_backward_create(
    const seqkern_context* context, const seqkern_attention_backward_tensors* layouts,
    const seqkern_attention_options* options, seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_attention_backward_run(const seqkern_plan* plan,
                                                          const seqkern_attention_backward_tensors* tensors,
                                                          void* workspace, size_t workspace_size);

/** Needs no workspace, and so has no plan. */
SEQKERN_API seqkern_status seqkern_merge_attention(const seqkern_context* context,
                                                   const seqkern_merge_attention_tensors* tensors);

/* Longformer attention */

typedef struct seqkern_longformer_options {
  size_t struct_size;
  int64_t window;
  int32_t compact_global_q;
  const double* scale;
  const seqkern_dropout* dropout;
  int32_t deterministic;
} seqkern_longformer_options;

/* clang-format off */
#define SEQKERN_LONGFORMER_OPTIONS {sizeof(seqkern_longformer_options), 0, 0, NULL, NULL, 0}
/* clang-format on */

typedef struct seqkern_longformer_attention_tensors {
  size_t struct_size;
  const seqkern_tensor *q, *k, *v, *out;
  const seqkern_tensor *lse, *is_global, *mask, *global_q, *global_k, *global_v; /**< Optional */
  const seqkern_tensor* out_remainder;                                           /**< Optional */
} seqkern_longformer_attention_tensors;

typedef struct seqkern_longformer_attention_backward_tensors {
  size_t struct_size;
  const seqkern_tensor *dout, *q, *k, *v, *out, *lse;
  const seqkern_tensor *dlse, *dq, *dk, *dv, *dglobal_q, *dglobal_k, *dglobal_v; /**< Optional */
  const seqkern_tensor *is_global, *mask, *global_q, *global_k, *global_v;       /**< Optional */
  const seqkern_tensor* out_remainder;                                           /**< Optional */
} seqkern_longformer_attention_backward_tensors;

SEQKERN_API seqkern_status seqkern_longformer_attention_create(
    const seqkern_context* context, const seqkern_longformer_attention_tensors* layouts,
    const seqkern_longformer_options* options, seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_longformer_attention_run(
    const seqkern_plan* plan, const seqkern_longformer_attention_tensors* tensors, void* workspace,
    size_t workspace_size);

SEQKERN_API seqkern_status seqkern_longformer_attention_backward_create(
    const seqkern_context* context, const seqkern_longformer_attention_backward_tensors* layouts,
    const seqkern_longformer_options* options, seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_longformer_attention_backward_run(
    const seqkern_plan* plan, const seqkern_longformer_attention_backward_tensors* tensors, void* workspace,
    size_t workspace_size);

/* Softmax */

enum {
  SEQKERN_POST_OP_SUM,
  SEQKERN_POST_OP_ADD,
  SEQKERN_POST_OP_SUB,
  SEQKERN_POST_OP_MUL,
  SEQKERN_POST_OP_DIV,
  SEQKERN_POST_OP_MAX,
  SEQKERN_POST_OP_MIN,
  SEQKERN_POST_OP_GE,
  SEQKERN_POST_OP_GT,
  SEQKERN_POST_OP_LE,
  SEQKERN_POST_OP_LT,
  SEQKERN_POST_OP_EQ,
  SEQKERN_POST_OP_NE,
  SEQKERN_POST_OP_RELU,
  SEQKERN_POST_OP_ELU,
  SEQKERN_POST_OP_LINEAR,
  SEQKERN_POST_OP_CLIP,
  SEQKERN_POST_OP_POW,
  SEQKERN_POST_OP_SWISH,
  SEQKERN_POST_OP_SOFT_RELU,
  SEQKERN_POST_OP_HARDSIGMOID,
  SEQKERN_POST_OP_HARDSWISH,
  SEQKERN_POST_OP_MISH,
  SEQKERN_POST_OP_GELU_TANH,
  SEQKERN_POST_OP_GELU_ERF,
  SEQKERN_POST_OP_LOGISTIC,
  SEQKERN_POST_OP_TANH,
  SEQKERN_POST_OP_EXP,
  SEQKERN_POST_OP_LOG,
  SEQKERN_POST_OP_SQRT,
  SEQKERN_POST_OP_SQUARE,
  SEQKERN_POST_OP_ABS,
  SEQKERN_POST_OP_ROUND
};

typedef struct seqkern_post_op {
  int32_t kind;
  const double* alpha;
  const double* beta;
} seqkern_post_op;

typedef struct seqkern_block {
  int64_t axis;
  int64_t size;
} seqkern_block;

typedef struct seqkern_blocked {
  int32_t rank;
  int64_t shape[SEQKERN_MAX_RANK];
  size_t block_count;
  const seqkern_block* blocks;
} seqkern_blocked;

typedef struct seqkern_softmax_options {
  size_t struct_size;
  int64_t axis;
  int32_t log;
  double logit_scale;
  int32_t inf_as_zero;
  double src_scale;
  size_t post_op_count;
  const seqkern_post_op* post_ops;
  double dst_scale;
  const seqkern_dropout* dropout;
  const seqkern_blocked* blocked;
} seqkern_softmax_options;

/* clang-format off */
#define SEQKERN_SOFTMAX_OPTIONS {sizeof(seqkern_softmax_options), -1, 0, 1, 0, 1, 0, NULL, 1, NULL, NULL}
/* clang-format on */

typedef struct seqkern_softmax_tensors {
  size_t struct_size;
  const seqkern_tensor *x, *out;
  const seqkern_tensor *mask, *logit_scale, *src_scale, *dst_scale; /**< Optional */
  size_t operand_count;
  const seqkern_tensor* operands; /**< An array */
} seqkern_softmax_tensors;

typedef struct seqkern_softmax_backward_tensors {
  size_t struct_size;
  const seqkern_tensor *dy, *y, *dx;
  const seqkern_tensor *logit_scale, *src_scale, *dst_scale; /**< Optional */
} seqkern_softmax_backward_tensors;

SEQKERN_API seqkern_status seqkern_softmax_create(const seqkern_context* context,
                                                  const seqkern_softmax_tensors* layouts,
                                                  const seqkern_softmax_options* options,
                                                  seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_softmax_run(const seqkern_plan* plan,
                                               const seqkern_softmax_tensors* tensors, void* workspace,
                                               size_t workspace_size);

SEQKERN_API seqkern_status seqkern_softmax_backward_create(const seqkern_context* context,
                                                           const seqkern_softmax_backward_tensors* layouts,
                                                           const seqkern_softmax_options* options,
                                                           seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_softmax_backward_run(const seqkern_plan* plan,
                                                        const seqkern_softmax_backward_tensors* tensors,
                                                        void* workspace, size_t workspace_size);

/* Matrix multiplication */

typedef struct seqkern_matmul_options {
  size_t struct_size;
  int32_t trans_x;
  int32_t trans_y;
  double scale;
  int64_t x_zero_point, y_zero_point, out_zero_point;
} seqkern_matmul_options;

/* clang-format off */
#define SEQKERN_MATMUL_OPTIONS {sizeof(seqkern_matmul_options), 0, 0, 1, 0, 0, 0}
/* clang-format on */

typedef struct seqkern_matmul_tensors {
  size_t struct_size;
  const seqkern_tensor *x, *y, *out;
  const seqkern_tensor *scale, *bias, *y_zero_point; /**< Optional */
} seqkern_matmul_tensors;

typedef struct seqkern_matmul_backward_tensors {
  size_t struct_size;
  const seqkern_tensor *dout, *x, *y;
  const seqkern_tensor *dx, *dy, *scale, *dbias; /**< Optional */
} seqkern_matmul_backward_tensors;

SEQKERN_API seqkern_status seqkern_matmul_create(const seqkern_context* context,
                                                 const seqkern_matmul_tensors* layouts,
                                                 const seqkern_matmul_options* options, seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_matmul_run(const seqkern_plan* plan, const seqkern_matmul_tensors* tensors,
                                              void* workspace, size_t workspace_size);

SEQKERN_API seqkern_status seqkern_matmul_backward_create(const seqkern_context* context,
                                                          const seqkern_matmul_backward_tensors* layouts,
                                                          const seqkern_matmul_options* options,
                                                          seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_matmul_backward_run(const seqkern_plan* plan,
                                                       const seqkern_matmul_backward_tensors* tensors,
                                                       void* workspace, size_t workspace_size);

/* Linear cross-entropy */

enum { SEQKERN_REDUCTION_MEAN, SEQKERN_REDUCTION_SUM, SEQKERN_REDUCTION_NONE };

typedef struct seqkern_linear_cross_entropy_options {
  size_t struct_size;
  double logit_scale;
  double softcap; /**< 0 for none */
  double label_smoothing;
  int64_t ignore_index;
  int32_t reduction;
} seqkern_linear_cross_entropy_options;

/* clang-format off */
#define SEQKERN_LINEAR_CROSS_ENTROPY_OPTIONS \
  {sizeof(seqkern_linear_cross_entropy_options), 1, 0, 0, -100, SEQKERN_REDUCTION_MEAN}
/* clang-format on */

typedef struct seqkern_linear_cross_entropy_tensors {
  size_t struct_size;
  const seqkern_tensor *x, *weight, *labels, *loss;
  const seqkern_tensor *bias, *dx, *dweight, *dbias; /**< Optional */
} seqkern_linear_cross_entropy_tensors;

typedef struct seqkern_linear_cross_entropy_backward_tensors {
  size_t struct_size;
  const seqkern_tensor *dloss, *x, *weight, *labels;
  const seqkern_tensor *bias, *dx, *dweight, *dbias; /**< Optional */
} seqkern_linear_cross_entropy_backward_tensors;

SEQKERN_API seqkern_status seqkern_linear_cross_entropy_create(
    const seqkern_context* context, const seqkern_linear_cross_entropy_tensors* layouts,
    const seqkern_linear_cross_entropy_options* options, seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_linear_cross_entropy_run(
    const seqkern_plan* plan, const seqkern_linear_cross_entropy_tensors* tensors, void* workspace,
    size_t workspace_size);

SEQKERN_API seqkern_status seqkern_linear_cross_entropy_backward_create(
    const seqkern_context* context, const seqkern_linear_cross_entropy_backward_tensors* layouts,
    const seqkern_linear_cross_entropy_options* options, seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_linear_cross_entropy_backward_run(
    const seqkern_plan* plan, const seqkern_linear_cross_entropy_backward_tensors* tensors, void* workspace,
    size_t workspace_size);

/* CTC */

enum { SEQKERN_CTC_INFEASIBLE_ERROR, SEQKERN_CTC_INFEASIBLE_ZERO, SEQKERN_CTC_INFEASIBLE_INF };

typedef struct seqkern_ctc_loss_options {
  size_t struct_size;
  int64_t blank;
  int32_t collapse_repeated;
  int32_t merge_repeated;
  int32_t infeasible;
  const int64_t* max_labels;
  int32_t skip_softmax; /**< Takes the scores as they are: `normalize = false` in C++ */
} seqkern_ctc_loss_options;

typedef struct seqkern_ctc_align_options {
  size_t struct_size;
  int64_t blank;
  const int64_t* max_labels;
  int32_t skip_softmax;
} seqkern_ctc_align_options;

typedef struct seqkern_ctc_greedy_decode_options {
  size_t struct_size;
  int64_t blank;
  int32_t merge_repeated;
} seqkern_ctc_greedy_decode_options;

/* clang-format off */
#define SEQKERN_CTC_LOSS_OPTIONS {sizeof(seqkern_ctc_loss_options), -1, 0, 1, SEQKERN_CTC_INFEASIBLE_ERROR, NULL, 0}
#define SEQKERN_CTC_ALIGN_OPTIONS {sizeof(seqkern_ctc_align_options), -1, NULL, 0}
#define SEQKERN_CTC_GREEDY_DECODE_OPTIONS {sizeof(seqkern_ctc_greedy_decode_options), -1, 1}
/* clang-format on */

typedef struct seqkern_ctc_loss_tensors {
  size_t struct_size;
  const seqkern_tensor *logits, *labels, *loss;
  const seqkern_tensor *grad, *input_lengths, *label_lengths, *label_indices; /**< Optional */
} seqkern_ctc_loss_tensors;

typedef struct seqkern_ctc_align_tensors {
  size_t struct_size;
  const seqkern_tensor *logits, *labels, *path, *score;
  const seqkern_tensor *input_lengths, *label_lengths, *label_indices, *frame_scores; /**< Optional */
} seqkern_ctc_align_tensors;

typedef struct seqkern_ctc_greedy_decode_tensors {
  size_t struct_size;
  const seqkern_tensor *logits, *labels, *lengths;
  const seqkern_tensor* input_lengths; /**< Optional */
} seqkern_ctc_greedy_decode_tensors;

SEQKERN_API seqkern_status seqkern_ctc_loss_create(const seqkern_context* context,
                                                   const seqkern_ctc_loss_tensors* layouts,
                                                   const seqkern_ctc_loss_options* options,
                                                   seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_ctc_loss_run(const seqkern_plan* plan,
                                                const seqkern_ctc_loss_tensors* tensors, void* workspace,
                                                size_t workspace_size);

SEQKERN_API seqkern_status seqkern_ctc_align_create(const seqkern_context* context,
                                                    const seqkern_ctc_align_tensors* layouts,
                                                    const seqkern_ctc_align_options* options,
                                                    seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_ctc_align_run(const seqkern_plan* plan,
                                                 const seqkern_ctc_align_tensors* tensors, void* workspace,
                                                 size_t workspace_size);

SEQKERN_API seqkern_status seqkern_ctc_greedy_decode_create(const seqkern_context* context,
                                                            const seqkern_ctc_greedy_decode_tensors* layouts,
                                                            const seqkern_ctc_greedy_decode_options* options,
                                                            seqkern_plan** plan);
SEQKERN_API seqkern_status seqkern_ctc_greedy_decode_run(const seqkern_plan* plan,
                                                         const seqkern_ctc_greedy_decode_tensors* tensors,
                                                         void* workspace, size_t workspace_size);

/* CTC beam search. It needs no plan, and runs on a CPU context. */

typedef struct seqkern_ngram_model seqkern_ngram_model;
typedef struct seqkern_ctc_beam_stream seqkern_ctc_beam_stream;
typedef struct seqkern_ctc_hypotheses seqkern_ctc_hypotheses;

/** Writes up to `size` further bytes of a file, and returns how many: 0 at its end, and -1 if it fails. */
typedef ptrdiff_t (*seqkern_byte_source)(void* file, char* buffer, size_t size);

typedef struct seqkern_ngram_model_options {
  size_t struct_size;
  const char* word_delimiter;
  /** Gives the text, such as from a decompressor. The path is then only a name. */
  seqkern_byte_source source;
  void* file;
} seqkern_ngram_model_options;

typedef struct seqkern_ctc_hotword {
  const int64_t* labels;
  size_t label_count;
  double bonus;
} seqkern_ctc_hotword;

typedef struct seqkern_ctc_beam_options {
  size_t struct_size;
  int64_t blank;
  int64_t beam;
  int64_t best;
  double prune; /**< INFINITY leaves out no class */
  int32_t skip_softmax;
  const seqkern_ngram_model* lm;
  double lm_weight;
  double word_bonus;
  const seqkern_ctc_hotword* hotwords;
  size_t hotword_count;
  double unknown_penalty;
  const double* margin; /**< NULL: it follows from lm and the weights */
} seqkern_ctc_beam_options;

/* clang-format off */
#define SEQKERN_NGRAM_MODEL_OPTIONS {sizeof(seqkern_ngram_model_options), "|", NULL, NULL}
#define SEQKERN_CTC_BEAM_OPTIONS {sizeof(seqkern_ctc_beam_options), -1, 32, 1, 10, 0, NULL, 0.5, 1, NULL, 0, 0, NULL}
/* clang-format on */

typedef struct seqkern_ctc_beam_tensors {
  size_t struct_size;
  const seqkern_tensor* logits;
  const seqkern_tensor* input_lengths; /**< Optional */
} seqkern_ctc_beam_tensors;

/** The arrays belong to the seqkern_ctc_hypotheses. */
typedef struct seqkern_ctc_hypothesis {
  const int32_t *labels, *frames;
  size_t length;
  double score;
} seqkern_ctc_hypothesis;

SEQKERN_API seqkern_status seqkern_ngram_model_create(const char* path, const char* const* tokens,
                                                      size_t token_count,
                                                      const seqkern_ngram_model_options* options,
                                                      seqkern_ngram_model** model);
SEQKERN_API int32_t seqkern_ngram_model_order(const seqkern_ngram_model* model);
SEQKERN_API const char* seqkern_ngram_model_warning(const seqkern_ngram_model* model);

/** Writes word_count + 1 results. */
SEQKERN_API seqkern_status seqkern_ngram_model_log_probabilities(const seqkern_ngram_model* model,
                                                                 const char* const* words, size_t word_count,
                                                                 double* results);

/** Streams that use the model stay usable. */
SEQKERN_API void seqkern_ngram_model_destroy(seqkern_ngram_model* model);

SEQKERN_API seqkern_status seqkern_ctc_beam_search(const seqkern_context* context,
                                                   const seqkern_ctc_beam_tensors* tensors,
                                                   const seqkern_ctc_beam_options* options,
                                                   seqkern_ctc_hypotheses** hypotheses);

SEQKERN_API seqkern_status seqkern_ctc_beam_stream_create(const seqkern_context* context,
                                                          const seqkern_ctc_beam_options* options,
                                                          seqkern_ctc_beam_stream** stream);
SEQKERN_API seqkern_status seqkern_ctc_beam_stream_feed(seqkern_ctc_beam_stream* stream,
                                                        const seqkern_ctc_beam_tensors* chunk);
SEQKERN_API seqkern_status seqkern_ctc_beam_stream_hypotheses(const seqkern_ctc_beam_stream* stream,
                                                              seqkern_ctc_hypotheses** hypotheses);
SEQKERN_API void seqkern_ctc_beam_stream_destroy(seqkern_ctc_beam_stream* stream);

/** An item's hypotheses, likeliest first. An item that is not there has none. */
SEQKERN_API size_t seqkern_ctc_hypotheses_count(const seqkern_ctc_hypotheses* hypotheses, size_t item);
SEQKERN_API seqkern_status seqkern_ctc_hypotheses_get(const seqkern_ctc_hypotheses* hypotheses, size_t item,
                                                      size_t index, seqkern_ctc_hypothesis* result);
SEQKERN_API void seqkern_ctc_hypotheses_destroy(seqkern_ctc_hypotheses* hypotheses);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */
