/* A program as it was built against release 0.1.0: it has that release's layouts in place of today's header.
 *
 * Each struct lies in memory that is otherwise junk, its padding included, so that a library that reads a
 * field where that release had none gets an error or a wrong result. Inputs are zeros or ones. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { I32 = 5, F32 = 11 };

typedef struct {
  void* data;
  int32_t dtype, rank, on_host;
  int64_t shape[8], strides[8];
} Tensor;

/* A struct of tensors is its size and then words, each a pointer or a count. */
typedef const void* Word;

typedef struct {
  size_t size;
  int32_t threads;
  Word max_isa, parallel_for, pool;
} CpuOptions;

typedef struct {
  size_t size;
  Word scale;
  double softcap;
  int32_t causal;
  Word window_left, window_right, q_offset, dropout;
  int32_t deterministic;
} AttentionOptions;

typedef struct {
  size_t size;
  int64_t window;
  int32_t compact_global_q;
  Word scale, dropout;
  int32_t deterministic;
} LongformerOptions;

typedef struct {
  size_t size;
  int64_t axis;
  int32_t log;
  double logit_scale;
  int32_t inf_as_zero;
  double src_scale;
  size_t post_op_count;
  Word post_ops;
  double dst_scale;
  Word dropout, blocked;
} SoftmaxOptions;

typedef struct {
  size_t size;
  int32_t trans_x, trans_y;
  double scale;
} MatmulOptions;

typedef struct {
  size_t size;
  int64_t blank;
  int32_t collapse_repeated, merge_repeated, infeasible;
  Word max_labels;
} CtcLossOptions;

typedef struct {
  size_t size;
  int64_t blank;
  Word max_labels;
} CtcAlignOptions;

typedef struct {
  size_t size;
  int64_t blank;
  int32_t merge_repeated;
} CtcDecodeOptions;

typedef int Create(void* context, const void* tensors, const void* options, void** plan);
typedef int Run(void* plan, const void* tensors, void* workspace, size_t size);
int seqkern_context_create_cpu(const CpuOptions* options, void** context);
int seqkern_tensor_dense(void* data, int32_t dtype, int32_t rank, const int64_t* shape, Tensor* result);
int seqkern_merge_attention(void* context, const void* tensors);
size_t seqkern_plan_workspace_size(void* plan);
size_t seqkern_plan_workspace_alignment(void* plan);
const char* seqkern_last_error(void);

static void* context;
static float zeros[4], ones[4] = {1, 1, 1, 1}, values[2] = {2, 4}, out[4], lse[2], gradient[4];

#define EXPECT(condition)                                                              \
  if (!(condition)) {                                                                  \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, seqkern_last_error()); \
    exit(1);                                                                           \
  }
#define NEAR(found, expected) EXPECT(fabs((found) - (expected)) < 1e-5)

static void* junk_with_size(size_t size) {
  size_t* memory = memset(malloc(1024), 0xA5, 1024);
  *memory = size;
  return memory;
}

#define OPTIONS(Type) Type* options = junk_with_size(sizeof(Type))

static Word tensor(void* data, int32_t dtype, int32_t rank, const int64_t* shape) {
  Tensor* result = malloc(sizeof(Tensor));
  EXPECT(!seqkern_tensor_dense(data, dtype, rank, shape, result));
  return result;
}

#define TENSOR(data, dtype, ...) \
  tensor(data, dtype, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]){__VA_ARGS__})
#define HEADS(data) TENSOR(data, F32, 1, 1, 2, 1)
#define ROWS(data) TENSOR(data, F32, 1, 1, 2)

static const void* tensors(size_t count, const Word* words) {
  Word* memory = junk_with_size((1 + count) * sizeof(Word));
  memcpy(memory + 1, words, count * sizeof(Word));
  return memory;
}

/* The words that are not given are null. */
#define TENSORS(count, ...) tensors(count, (Word[count]){__VA_ARGS__})

static void call(Create* create, Run* run, const void* arguments, const void* options) {
  void* plan;
  EXPECT(!create(context, arguments, options, &plan));
  const size_t alignment = seqkern_plan_workspace_alignment(plan);
  const size_t size = (seqkern_plan_workspace_size(plan) / alignment + 1) * alignment;
  EXPECT(!run(plan, arguments, aligned_alloc(alignment, size), size));
}

#define CALL(name, ...)                                                                 \
  {                                                                                     \
    Create seqkern_##name##_create;                                                     \
    Run seqkern_##name##_run;                                                           \
    call(seqkern_##name##_create, seqkern_##name##_run, TENSORS(__VA_ARGS__), options); \
  }

static void attention(void) {
  OPTIONS(AttentionOptions);
  options->scale = options->window_left = options->window_right = options->q_offset = options->dropout = NULL;
  options->softcap = options->deterministic = 0;
  options->causal = 1;
  CALL(attention, 9, HEADS(zeros), HEADS(zeros), HEADS(values), HEADS(out), ROWS(lse));
  NEAR(out[0], 2);
  NEAR(out[1], 3);
  CALL(attention_backward, 15, HEADS(ones), HEADS(zeros), HEADS(zeros), HEADS(values), HEADS(out), ROWS(lse),
       NULL, NULL, NULL, HEADS(gradient));
  NEAR(gradient[0], 1.5);
  NEAR(gradient[1], 0.5);
  EXPECT(!seqkern_merge_attention(context,
                                  TENSORS(5, (Word)1, HEADS(values), ROWS(zeros), HEADS(out), ROWS(lse))));
  NEAR(out[1], 4);
}

static void longformer(void) {
  OPTIONS(LongformerOptions);
  options->window = 1;
  options->scale = options->dropout = NULL;
  options->compact_global_q = options->deterministic = 0;
  CALL(longformer_attention, 10, HEADS(zeros), HEADS(zeros), HEADS(values), HEADS(out), ROWS(lse));
  NEAR(out[0], 3);
  CALL(longformer_attention_backward, 18, HEADS(ones), HEADS(zeros), HEADS(zeros), HEADS(values), HEADS(out),
       ROWS(lse), NULL, NULL, NULL, HEADS(gradient));
  NEAR(gradient[0], 1);
}

static void softmax(void) {
  OPTIONS(SoftmaxOptions);
  options->axis = -1;
  options->post_op_count = options->log = options->inf_as_zero = 0;
  options->logit_scale = options->src_scale = options->dst_scale = 1;
  options->post_ops = options->dropout = options->blocked = NULL;
  CALL(softmax, 8, ROWS(zeros), ROWS(out));
  NEAR(out[0], 0.5);
  CALL(softmax_backward, 6, ROWS(values), ROWS(out), ROWS(gradient));
  NEAR(gradient[0], -0.5);
}

static void matmul(void) {
  OPTIONS(MatmulOptions);
  options->trans_x = 0;
  options->trans_y = 1;
  options->scale = 2;
  const Word product = TENSOR(out, F32, 1, 1, 1);
  CALL(matmul, 4, ROWS(ones), ROWS(values), product);
  NEAR(out[0], 12);
  CALL(matmul_backward, 6, product, ROWS(ones), ROWS(values), ROWS(gradient));
  NEAR(gradient[1], 96);
}

/* Of four even paths through two frames of two classes, three emit the label. The logits need a softmax. */
static void ctc(void) {
  int32_t label = 1, path[2], length;
  const Word logits = TENSOR(ones, F32, 2, 1, 2), labels = TENSOR(&label, I32, 1, 1);
  {
    OPTIONS(CtcLossOptions);
    options->blank = options->collapse_repeated = options->infeasible = 0;
    options->merge_repeated = 1;
    options->max_labels = NULL;
    CALL(ctc_loss, 7, logits, labels, TENSOR(out, F32, 1));
    NEAR(out[0], -log(0.75));
  }
  {
    OPTIONS(CtcAlignOptions);
    options->blank = 0;
    options->max_labels = NULL;
    CALL(ctc_align, 7, logits, labels, TENSOR(path, I32, 1, 2), TENSOR(out, F32, 1));
    NEAR(out[0], log(0.25));
  }
  OPTIONS(CtcDecodeOptions);
  options->blank = options->merge_repeated = 0;
  CALL(ctc_greedy_decode, 4, TENSOR(values, F32, 1, 1, 2), TENSOR(path, I32, 1, 1), TENSOR(&length, I32, 1));
  EXPECT(length == 1 && path[0] == 1);
}

int main(void) {
  OPTIONS(CpuOptions);
  options->threads = 1;
  options->max_isa = options->parallel_for = options->pool = NULL;
  EXPECT(!seqkern_context_create_cpu(options, &context));
  attention(), longformer(), softmax(), matmul(), ctc();
}
