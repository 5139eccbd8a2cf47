// Which block does what, for every family of kernels.
//
// A kernel cuts each head of each sequence into tiles of rows, and perhaps each tile's columns into splits.
// Tickets number these works. For a dense batch a formula resolves a ticket. Where only the device knows the
// lengths, a small kernel first ranks the sequences, longest first, and lists their works.
#pragma once

#include <cstdint>

#include "cuda/attention/span.h"
#include "cuda/divisor.h"

namespace seqkern::cuda {

struct Work {
  int item = -1;  // Of a dense batch, or the sequence's rank. Negative for a ticket past the last work.
  int head = 0;
  int tile = 0;  // It rises with the tickets.
  int tiles = 0;
  int split = 0;
  int splits = 1;
  int first_slot = 0;  // The queries times the splits of all earlier sequences that are split.

  SEQKERN_INLINE bool exists() const { return item >= 0; }

  // Under a causal mask the last queries see the most keys, and so should start first.
  SEQKERN_INLINE int tile_from_end() const { return tiles - 1 - tile; }
};

// A Span in one sector of memory. The block that lists sequences would write odd sizes ten times as slowly.
struct alignas(32) StoredSpan {
  int first_shift;
  int last_shift;
  int key_count;  // Negative if it is not valid.
  int index;
  int q_origin;
  int k_origin;
  int q_len;
  int k_len;

  SEQKERN_INLINE static StoredSpan of(const Span& span) {
    return {span.first_shift, span.last_shift, span.valid ? span.key_count : -1,
            span.index,       span.q_origin,   span.k_origin,
            span.q_len,       span.k_len};
  }

  SEQKERN_INLINE Span span() const {
    return {{first_shift, last_shift, key_count < 0 ? 0 : key_count, key_count >= 0},
            index,
            q_origin,
            k_origin,
            q_len,
            k_len};
  }
};

// What the works of a sequence have in common. The list repeats it for each work of one head.
struct alignas(32) Listing {
  int rank;
  uint32_t first_place;  // In the list.
  uint32_t tiles;
  uint32_t splits;
  uint32_t first_slot;
};

// Heads go in sections, which take their first tiles, then their second, and so on. Narrow sections keep
// their rows in L2. Wide ones start all long works before the short, so that blocks end together.
struct Order {
  int64_t abreast = 1;
  int64_t last_abreast = 0;  // The width of the last section, if that differs.
};

class Schedule {
 public:
  Schedule() = default;

  // `heads` may be whatever else each sequence has several of, that are cut alike.
  static Schedule dense(int64_t items, int64_t heads, int64_t tiles, Order order = {}, int64_t splits = 1,
                        int64_t item_slots = 0) {
    Schedule schedule(heads, items * heads, items * heads * tiles * splits, order);
    schedule.tiles_ = Divisor(tiles);
    schedule.places_ = Divisor(tiles * splits);
    schedule.splits_ = static_cast<int>(splits);
    schedule.item_slots_ = static_cast<int>(item_slots);
    return schedule;
  }

  // `sequences` are by rank.
  static Schedule listed(int64_t heads, Order order, const Listing* list, int64_t places,
                         const StoredSpan* sequences) {
    Schedule schedule(heads, heads, heads * places, order);
    schedule.list_ = list;
    schedule.sequences_ = sequences;
    return schedule;
  }

  SEQKERN_INLINE int tickets() const { return tickets_; }
  SEQKERN_INLINE int dense_tiles() const { return tiles_.value(); }
  SEQKERN_INLINE bool is_listed() const { return list_ != nullptr; }

  // For a dense batch it reads no memory.
  template <bool kMayBeListed = true>
  SEQKERN_INLINE Work work(int ticket) const {
    if (ticket >= tickets_) return {};
    if (!kMayBeListed || !is_listed()) {
      const auto [head, place] = head_and_place(ticket, ticket / places_, places_.value());
      const int item = head / heads_;
      return {item,           head % heads_, place % tiles_,    tiles_.value(),
              place / tiles_, splits_,       item * item_slots_};
    }
    const Listing own = list_[ticket / heads_];
    if (own.rank < 0) return {};
    const uint32_t places = own.tiles * own.splits;
    const uint32_t in_sequence = ticket - own.first_place * heads_.value();
    const auto narrow = [](uint32_t value) { return static_cast<int>(value); };
    const auto [head, place] =
        head_and_place(narrow(in_sequence), narrow(in_sequence / places), narrow(places));
    return {own.rank,
            head,
            narrow(place % own.tiles),
            narrow(own.tiles),
            narrow(place / own.tiles),
            narrow(own.splits),
            narrow(own.first_slot)};
  }

  template <bool kMayBeListed = true>
  SEQKERN_INLINE Span sequence(int item, const AttentionInputs& inputs) const {
    return kMayBeListed && is_listed() ? sequences_[item].span() : Span::of_item(inputs, item);
  }

 private:
  struct Position {
    int head;
    int place;
  };

  // Sections run through `ordered_heads`. The one that may be short comes first.
  Schedule(int64_t heads, int64_t ordered_heads, int64_t tickets, Order order)
      : heads_(heads),
        tickets_(static_cast<int>(tickets)),
        last_section_(static_cast<int>(greater(ordered_heads - order.last_abreast, 0))),
        first_width_(last_section_ > 0 ? (last_section_ - 1) % order.abreast + 1 : 1),
        width_(order.abreast),
        last_width_(greater(ordered_heads - last_section_, 1)) {}

  // `in_turn` is the head that the ticket would have without sections.
  SEQKERN_INLINE Position head_and_place(int ticket, int in_turn, int places) const {
    const auto in_section = [&](int first_head, const Divisor& width) {
      const int own = ticket - first_head * places;
      return Position{first_head + own % width, own / width};
    };
    if (in_turn >= last_section_) return in_section(last_section_, last_width_);
    if (in_turn < first_width_.value()) return in_section(0, first_width_);
    return in_section(in_turn - (in_turn - first_width_.value()) % width_, width_);
  }

  const Listing* list_ = nullptr;
  const StoredSpan* sequences_ = nullptr;
  Divisor heads_;
  int tickets_ = 0;
  int last_section_ = 0;  // Its first head.
  Divisor first_width_;
  Divisor width_;
  Divisor last_width_;
  Divisor tiles_;  // These four for a dense batch.
  Divisor places_;
  int splits_ = 1;
  int item_slots_ = 0;
};

}  // namespace seqkern::cuda
