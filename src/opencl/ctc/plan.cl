// The other side of ctc/plan.h and gpu/ctc/workspace.h, and how work-items share rows.

typedef struct {
  long entry_counts, entries, starts, labels, references, costs;
  long slot_of_label, slot_classes, some_position;
  long emissions, occupancies, checkpoints, totals, choices;
  long frames, batch, classes, blank;
  int normalization, exact_rows;
  int pairs, slots, chunks, directions, checkpoints_kept;
  int width, span, tiles;
} Plan;

enum { kInvalid, kInfeasible, kFeasible };
enum { kSoftmax, kNone, kChecked };

typedef struct {
  int status, frames, labels, slots;
} Item;

// Every kernel's first parameters, and what they lead to.
#define WORKSPACE BUFFER(workspace), Plan plan
#define ITEMS AS_POINTER(Item, workspace)
#define ARRAY(T, name) ((global T*)(AS_POINTER(char, workspace) + plan.name))

INLINE int padded_chunks(int frames) { return frames / CHUNK_FRAMES + 1; }
INLINE int tile_first(Plan plan, int tile) { return tile * (plan.width - plan.span); }
INLINE int first_owned(Plan plan, int tile) { return tile == 0 ? 0 : tile_first(plan, tile) + plan.span; }

// Of a frame's slots, in the emissions and the occupancies.
INLINE long slots_row(Plan plan, long item, long frame) {
  return (item * plan.chunks * CHUNK_FRAMES + frame) * plan.slots;
}

INLINE long offset_of(Heads view, long item, long frame, long index) {
  return heads_offset(view, item, 0, frame) + index * view.channel_stride;
}

INLINE float logit_at(Heads logits, long item, long frame, long index) {
  return load(logits.data, offset_of(logits, item, frame, index), logits.dtype);
}

INLINE global int* class_at(Heads classes, long item, long frame) {
  return (global int*)classes.data + offset_of(classes, item, frame, 0);
}

INLINE long table_at(Heads table, long row, long column) {
  return load_integer(table.data, offset_of(table, row, 0, column), table.dtype);
}

// The item's own frames, or -1 if its length makes it invalid.
INLINE int frames_of(Plan plan, Heads input_lengths, long item) {
  const long length = input_lengths.data ? table_at(input_lengths, 0, item) : plan.frames;
  return length < 0 || length > plan.frames ? -1 : plan.classes > 0 ? length : 0;
}

INLINE void sync_global(void) { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }

// The work-items that share a frame of an item. Those past the last get a frame that no item has.
typedef struct {
  long frame, item;
  int member;
} Teammate;

INLINE Teammate join_team(Plan plan, int size) {
  const long row = ((long)get_group_id(0) * GROUP + get_local_id(0)) >> (31 - clz(size));
  const long frame = row / plan.batch;
  const Teammate mate = {frame, row - frame * plan.batch, (int)get_local_id(0) & (size - 1)};
  return mate;
}
