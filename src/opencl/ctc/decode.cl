#include "ctc/plan.cl"
#include "ctc/slices.cl"

DEFINE_REDUCTION(group_best, ulong, max)

// Greater for a greater logit, NaN above all, and then for an earlier class. Both zeros are alike.
INLINE ulong rank_of(float logit, int index) {
  const uint order = isnan(logit) ? UINT_MAX : logit < 0 ? ~as_uint(logit) : as_uint(logit) | 0x80000000U;
  return upsample(order, ~(uint)index);
}

// A team to a frame of an item.
kernel GROUP_OF(GROUP) void find_best_classes(WORKSPACE, int team, HEADS(logits), HEADS(input_lengths)) {
  local ulong scratch[GROUP];
  const Teammate mate = join_team(plan, team);
  const int classes = mate.frame < frames_of(plan, AS_HEADS(input_lengths), mate.item) ? plan.classes : 0;
  float greatest = -INFINITY;
  int its_class = mate.member;
  for (int first = mate.member; first < classes; first += 2 * IN_FLIGHT * team) {
    float values[2 * IN_FLIGHT];
    UNROLL for (int place = 0; place < 2 * IN_FLIGHT; ++place) {
      values[place] =
          logit_at(AS_HEADS(logits), mate.item, mate.frame, min(first + place * team, classes - 1));
    }
    UNROLL for (int place = 0; place < 2 * IN_FLIGHT; ++place) {
      if (values[place] <= greatest || isnan(greatest)) continue;
      greatest = values[place];
      its_class = min(first + place * team, classes - 1);
    }
  }
  const ulong rank = group_best(rank_of(greatest, its_class), team, scratch);
  if (classes > 0 && mate.member == 0) ARRAY(int, labels)[mate.item * plan.frames + mate.frame] = ~(uint)rank;
}

INLINE bool is_emitted(const global int* best, long frame, long blank, bool merge) {
  return best[frame] != blank && !(merge && frame > 0 && best[frame] == best[frame - 1]);
}

// A group to an item.
kernel GROUP_OF(GROUP) void collapse_classes(WORKSPACE, HEADS(input_lengths), int merge, HEADS(labels),
                                             BUFFER(lengths), long stride) {
  local long scratch[GROUP + SEGMENTS];
  const long item = get_group_id(0);
  const Heads labels = AS_HEADS(labels);
  const int frames = frames_of(plan, AS_HEADS(input_lengths), item);
  const global int* best = ARRAY(int, labels) + item * plan.frames;
  const Range slice = own_slice((Range){0, frames});
  long count = 0;
  for (long frame = slice.begin; frame < slice.end; ++frame)
    count += is_emitted(best, frame, plan.blank, merge);
  const long2 counts = sum_before(count, scratch);
  for (long frame = slice.begin, place = counts.x; frame < slice.end; ++frame) {
    if (is_emitted(best, frame, plan.blank, merge)) *class_at(labels, item, place++) = best[frame];
  }
  for (long place = counts.y + get_local_id(0); place < plan.frames; place += GROUP)
    *class_at(labels, item, place) = -1;
  if (get_local_id(0) == 0) AS_POINTER(int, lengths)[item * stride] = frames < 0 ? -1 : counts.y;
}
