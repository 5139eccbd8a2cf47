// A thread has its totals of a tile in registers. While the next tile is multiplied it stores them and loads
// that tile's in their place, a part at a time, so that the tensor cores wait only for the additions.
//
// Until the last chunk the totals lie within each 32 columns as the threads have them, so that they move in
// whole vectors.
#include "cuda/lanes.cuh"
#include "cuda/loss/short_totals.h"
#include "cuda/matmul/hopper/kernel.cuh"
#include "cuda/ptx/mma.cuh"

namespace seqkern::cuda::loss {
namespace {

namespace hopper = matmul::hopper;

constexpr int kTileColumns = 256;
constexpr int kPartColumns = 64;
constexpr int kParts = kTileColumns / kPartColumns;
constexpr int kPartPairs = kPartColumns / 4;  // Of one thread.

struct Options {
  uint32_t* out;  // In pairs, as is the pitch.
  int64_t pitch;
  uint4* remainders;
  int rows;
  int parts;  // Of a row.
  bool is_first;
  bool is_last;
};

using Words = uint32_t[4];

// Takes no branch, and is the first to leave L2.
__device__ __forceinline__ void store_if(bool is_wanted, const Words& words, void* to) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%4], {%0, %1, %2, %3}; }"
               :
               : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(to), "r"(int{is_wanted}));
}

// A thread's totals of 64 columns, as the upper 20 bits of floats.
struct Part {
  Words pairs[2][2];  // By the row, and the half of the columns.
  Words remainders;   // A word for each four pairs. Shifted by 4 i, it has pair i's at the top of its halves.

  // `half_unit` is half of the last place that is kept.
  __device__ __forceinline__ void add(const float* sums, float scale, int half_unit) {
#pragma unroll
    for (int vector = 0; vector < 4; ++vector) {
      Words& upper = pairs[vector % 2][vector / 2];
      Words lower;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const auto added = [&](int index) {
          const uint32_t old = __byte_perm(remainders[vector] << 4 * pair & 0xF000F000, upper[pair],
                                           index == 0 ? 0x5410 : 0x7632);
          const float sum = sums[vector / 2 * kPartPairs + 4 * pair + vector % 2 * 2 + index];
          const int bits = __float_as_int(fmaf(sum, scale, __uint_as_float(old)));
          return __viaddmax_s32(bits, half_unit, bits);  // NaN would wrap around.
        };
        const uint32_t first = added(0);
        const uint32_t second = added(1);
        upper[pair] = __byte_perm(first, second, 0x7632);
        lower[pair] = __byte_perm(first, second, 0x5410);
      }
      remainders[vector] = (__byte_perm(lower[0], lower[2], 0x3715) & 0xF0F0F0F0) |
                           (__byte_perm(lower[1], lower[3], 0x3715) >> 4 & 0x0F0F0F0F);
    }
  }
};

// A warp's first row and part of a tile.
struct Corner {
  int row;
  int part;
};

// Where a thread has a part. It is found anew each time, or the compiler would spill to keep them all.
struct Place {
  int lane = thread_in_branch() & (kWarpSize - 1);
  bool has_row[2];
  uint32_t* rows[2];  // At the part's first column.
  uint4* remainders;

  __device__ __forceinline__ Place(const Options& options, Corner corner, int part) {
    part += corner.part;
    for (int half = 0; half < 2; ++half) {
      const int row = corner.row + 8 * half + (lane >> 2);
      has_row[half] = row < options.rows && part < options.parts;
      rows[half] = options.out + row * options.pitch + part * (kPartColumns / 2);
    }
    const int64_t index = int64_t{corner.row / hopper::kWarpRows} * options.parts + part;
    remainders = options.remainders + index * kWarpSize + lane;
  }

  // Of the pairs in one half of the columns, if each thread has `run` neighbours.
  __device__ __forceinline__ uint32_t* at(int row, int half, int run) const {
    return rows[row] + half * (kPartColumns / 4) + (lane & 3) * run;
  }
};

class ShortAdder {
 public:
  using Step = hopper::StepProduct<BFloat16, BFloat16, ptx::Major::kMN, ptx::Major::kMN>;

  __device__ __forceinline__ ShortAdder(const hopper::Parameters& parameters, hopper::Panels panels,
                                        int first_row, const Options& options)
      : options_(options),
        inbox_(panels.vectors() + hopper::lane()),
        scale_(*parameters.product.out.scales),
        first_row_(first_row),
        held_{options.rows, 0} {}

  __device__ __forceinline__ void begin(const hopper::Tile& tile) {
    next_ = {tile.m + first_row_, tile.n / kPartColumns};
    steps_apart_ = tile.steps / (kParts + 1);  // The last part has time to arrive.
  }

  __device__ __forceinline__ void during(int step, int group) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (step != part * steps_apart_ + group * (steps_apart_ / 2)) continue;
      if (part > 0) receive(part - 1);
      store(part);
      request(part);
    }
  }

  __device__ __forceinline__ void write(float (&sums)[kTileColumns / 2], const hopper::Tile& /*tile*/) {
    receive(kParts - 1);
    held_ = next_;
    const int half_unit = options_.is_last ? 0x8000 : 0x800;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      parts_[part].add(sums + part * 2 * kPartPairs, scale_, half_unit);
  }

  __device__ __forceinline__ void finish() const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) store(part);
  }

 private:
  __device__ __forceinline__ void store(int part) const {
    const Place place(options_, held_, part);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Words& pairs = parts_[part].pairs[row][half];
        store_if(place.has_row[row] && !options_.is_last, pairs, place.at(row, half, 4));
        if (!place.has_row[row] || !options_.is_last) continue;
        for (int pair = 0; pair < 4; ++pair) place.at(row, half, 1)[4 * pair] = pairs[pair];
      }
    }
    store_if(place.has_row[0] && !options_.is_last, parts_[part].remainders, place.remainders);
  }

  // By way of shared memory, since the compiler has each step wait for all loads into registers.
  __device__ __forceinline__ void request(int part) const {
    const Place place(options_, next_, part);
#pragma unroll
    for (int vector = 0; vector < 4; ++vector) {
      ptx::copy_async<16>(inbox_ + vector * kWarpSize, place.at(vector / 2, vector % 2, 4),
                          place.has_row[vector / 2] && !options_.is_first);
    }
    ptx::copy_async<16>(inbox_ + 4 * kWarpSize, place.remainders, place.has_row[0] && !options_.is_first);
    ptx::commit_copies();
  }

  __device__ __forceinline__ void receive(int part) {
    ptx::wait_for_copies();
#pragma unroll
    for (int vector = 0; vector < 5; ++vector) {
      const uint4 received = inbox_[vector * kWarpSize];
      Words& words = vector < 4 ? parts_[part].pairs[vector / 2][vector % 2] : parts_[part].remainders;
      words[0] = received.x;
      words[1] = received.y;
      words[2] = received.z;
      words[3] = received.w;
    }
  }

  const Options& options_;
  uint4* inbox_;  // Five vectors, a warp apart.
  float scale_;
  int first_row_;
  int steps_apart_;
  Corner held_;  // Of the totals that are yet to be stored.
  Corner next_;
  Part parts_[kParts] = {};
};

}  // namespace

bool can_add_to(const ShortTotals& totals) {
  const MatmulProblem& product = totals.product;
  return product.k.stride.x > 1 && product.k.stride.y > 1 && product.n.stride.out == 1 &&
         product.n.size % kPartColumns == 0 && product.m.stride.out % 8 == 0 &&
         matmul::is_aligned(product.out) && matmul::suits_hopper(product) &&
         matmul::hopper_reads_x(product) && matmul::hopper_reads_x(product.transposed());
}

void add_to(const Queue& queue, const ShortTotals& totals) {
  const MatmulProblem& product = totals.product;
  hopper::launch_with<float, kTileColumns, ShortAdder>(
      queue, hopper::parameters_of_whole_sums(product, kTileColumns, false),
      Options{.out = static_cast<uint32_t*>(product.out),
              .pitch = product.m.stride.out / 2,
              .remainders = static_cast<uint4*>(totals.remainders),
              .rows = static_cast<int>(product.m.size),
              .parts = static_cast<int>(product.n.size / kPartColumns),
              .is_first = totals.is_first,
              .is_last = totals.is_last});
}

}  // namespace seqkern::cuda::loss
