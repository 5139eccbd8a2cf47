/* Causal attention from C, on heads that lie side by side in memory, as a projection leaves them.
 *
 *   cc -std=c99 attention.c $(pkg-config --cflags --libs seqkern)
 */
#define _POSIX_C_SOURCE 200112L

#include <seqkern/seqkern_c.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 5, HEADS = 2, CHANNELS = 8 };

static void check(seqkern_status status) {
  if (status == SEQKERN_OK) return;
  fprintf(stderr, "%s\n", seqkern_last_error());
  exit(EXIT_FAILURE);
}

/* Sees (tokens, heads * channels) as (batch, heads, tokens, channels), without a copy. */
static seqkern_tensor split_heads(float rows[TOKENS][HEADS * CHANNELS]) {
  seqkern_tensor view;
  check(seqkern_tensor_dense(rows, SEQKERN_F32, 4, (int64_t[]){1, TOKENS, HEADS, CHANNELS}, &view));
  check(seqkern_tensor_permute(&view, 4, (int64_t[]){0, 2, 1, 3}, &view));
  return view;
}

int main(void) {
  static float zeros[TOKENS][HEADS * CHANNELS], values[TOKENS][HEADS * CHANNELS],
      result[TOKENS][HEADS * CHANNELS];
  for (int token = 0; token < TOKENS; ++token) values[token][0] = (float)token;

  const seqkern_tensor qk = split_heads(zeros), v = split_heads(values), out = split_heads(result);
  const seqkern_attention_tensors tensors = {sizeof tensors, .q = &qk, .k = &qk, .v = &v, .out = &out};
  seqkern_attention_options options = SEQKERN_ATTENTION_OPTIONS;
  options.causal = 1;

  seqkern_context* context;
  seqkern_plan* plan;
  check(seqkern_context_create_cpu(NULL, &context));
  check(seqkern_attention_create(context, &tensors, &options, &plan));

  const size_t size = seqkern_plan_workspace_size(plan);
  void* workspace;
  if (posix_memalign(&workspace, seqkern_plan_workspace_alignment(plan), size) != 0) return EXIT_FAILURE;
  check(seqkern_attention_run(plan, &tensors, workspace, size));

  /* All scores are equal, so each token gets the mean of the values so far. */
  for (int token = 0; token < TOKENS; ++token) printf("%.2f\n", result[token][0]);

  free(workspace);
  seqkern_plan_destroy(plan);
  seqkern_context_destroy(context);
  return EXIT_SUCCESS;
}
