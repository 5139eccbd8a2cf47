#pragma once

#include "cuda/attention/hopper/forward/storage.cuh"
#include "cuda/longformer/hopper/forward_work.cuh"

namespace seqkern::cuda::hopper::forward {

// Each warpgroup's band starts a piece after that of the one before, so it skips as many pieces of the band's
// first tile, and needs a step less than the work has tiles. A step is two pieces out of two tiles.
template <class Config>
class StaggeredCursor {
 public:
  static constexpr int kParts = 2;
  static_assert(Config::kKeys == kParts * kPieceKeys && Config::kGroups - 1 <= kParts);

  __device__ __forceinline__ StaggeredCursor(Storage<Config>& storage, int group)
      : storage_(storage), group_(group) {}

  // Moves the work's first key to where this warpgroup's walk seems to start.
  __device__ __forceinline__ void enter(LongformerWork& work) {
    gathered_ = __shfl_sync(kAllLanes, (work.first_key_of_band() - work.first_key) / kPieceKeys, 0);
    skipped_ = __shfl_sync(kAllLanes, max(group_ - work.clipped_pieces, 0), 0);
    work.first_key += skipped_ * kPieceKeys;
  }

  __device__ __forceinline__ void await_keys(int step) {
    if (step == 0) storage_.key_ring.wait_full(position_);
    storage_.key_ring.wait_full(position_.next());
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      offsets_[part] = part + (step * kParts + part < gathered_ ? 0 : skipped_);
      pieces_[part] = piece_at(position_, offsets_[part]);
    }
  }

  __device__ __forceinline__ void await_values() {
    storage_.value_ring.wait_full(previous_);
    storage_.value_ring.wait_full(previous_.next());
  }

  __device__ __forceinline__ auto keys(int part, int channel) const {
    return as_pieces(storage_.keys)[pieces_[part]].summing_columns(0, channel);
  }

  __device__ __forceinline__ auto values(int key, int /*channel*/) const {
    return as_pieces(storage_.values)[previous_pieces_[key / kPieceKeys]].summing_rows(key % kPieceKeys);
  }

  __device__ __forceinline__ uint32_t present_keys() const {
    const auto of_piece = [&](uint32_t piece) -> uint32_t {
      return reinterpret_cast<const uint16_t*>(storage_.walk.present_keys[piece / kParts] +
                                               threadIdx.x % 4)[piece % kParts];
    };
    return of_piece(pieces_[0]) | of_piece(pieces_[1]) << 16;
  }

  __device__ __forceinline__ void release_keys(bool ends_work) {
    storage_.key_ring.release(position_);
    if (ends_work) storage_.key_ring.release(position_.next());
  }

  __device__ __forceinline__ void release_values(bool ends_work) {
    storage_.value_ring.release(previous_);
    if (ends_work) storage_.value_ring.release(previous_.next());
  }

  __device__ __forceinline__ void advance() {
    previous_ = value_position_;
    for (int part = 0; part < kParts; ++part) previous_pieces_[part] = piece_at(previous_, offsets_[part]);
    leave();
  }

  // Steps over a work's last tile.
  __device__ __forceinline__ void leave() {
    position_.advance();
    value_position_.advance();
  }

 private:
  using KeyTile = typename Storage<Config>::KeyTile;
  using Piece = ptx::SwizzledTile<typename Config::Element, kPieceKeys, Config::kHeadSize>;
  static_assert(KeyTile::kPanels == 1, "a ring of tiles is also one of pieces");

  __device__ __forceinline__ static const Piece* as_pieces(const KeyTile* ring) {
    return reinterpret_cast<const Piece*>(ring);
  }

  template <int kStages>
  __device__ __forceinline__ static uint32_t piece_at(ptx::RingPosition<kStages> tile, int offset) {
    const int piece = tile.stage * kParts + offset;
    return piece < kStages * kParts ? piece : piece - kStages * kParts;
  }

  Storage<Config>& storage_;
  int group_;
  int gathered_ = 0;  // These two count pieces.
  int skipped_ = 0;
  ptx::RingPosition<Config::kStages> position_;
  ptx::RingPosition<Config::kValueStages> value_position_;
  ptx::RingPosition<Config::kValueStages> previous_;
  int offsets_[kParts] = {};  // Of the step's pieces, from the start of its first tile.
  uint32_t pieces_[kParts] = {};
  uint32_t previous_pieces_[kParts] = {};
};

}  // namespace seqkern::cuda::hopper::forward
