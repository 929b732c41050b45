// How a GEMM's rows are cut into blocks. For experts, each row has a copy for each of its choices, and the copies
// are grouped by expert. A group starts at a multiple of 8 places, as the GEMM's inputs are swizzled by row.
#pragma once
#include "block.cuh"

// Whether a projection is a whole op, or one half of a mixture of experts.
enum Routing { DENSE, OPENING, CLOSING };

struct alignas(16) RowBlock { int first, end, expert; };

struct Groups {
  RowBlock blocks[GROUPED_ROWS / 8];
  int places[GROUPED_ROWS];  // for each row and choice
  int count;                 // of blocks
};
static_assert(GROUPS_AT + sizeof(Groups) <= EXPERT_HIDDEN_AT);

INLINE Groups& groups_of(const Memory& memory) { return *(Groups*)(memory.state + GROUPS_AT); }

// What is read here is out of range only after a timeout.
INLINE int grouped_place(const Memory& memory, int copy) {
  return min((u32)__ldcg(groups_of(memory).places + copy), GROUPED_ROWS - 1);
}

// Blocks of up to ROWS rows, counted from the block's first.
template <class Op, int ROWS> struct RowBlocks {
  static constexpr bool GROUPED = Op::ROUTING != DENSE;

  static INLINE int count(const Block& block) { return GROUPED ? block.row_blocks : ceil_div(block.rows(), ROWS); }

  static INLINE RowBlock at(const Block& block, int index) {
    if constexpr (GROUPED) {
      uint4 found = __ldcg((const uint4*)groups_of(block).blocks + index);
      u32 first = min(found.x & ~7, GROUPED_ROWS - ROWS);
      return {(int)first, (int)min(found.y, first + ROWS), (int)min(found.z, Op::COUNT - 1)};
    }
    return {index * ROWS, block.rows(), 0};
  }
};

// A GEMM over the groups. How many there are is known only after the wait, so every block takes part.
template <class Gemm> struct OverGroups : Gemm {
  static INLINE int tasks(const Block& block, const PlacedOp&) { return block.blocks; }
  static INLINE void fetch(Block& block, const PlacedOp& op, int task) { agree(block), Gemm::fetch(block, op, task); }
  static INLINE void run(Block& block, const PlacedOp& op, int task) { agree(block), Gemm::run(block, op, task); }
  static INLINE void fetch_inputs(Block& block, const PlacedOp& op, int task) {
    agree(block), Gemm::fetch_inputs(block, op, task);
  }

 private:
  // One thread reads the count for all. Were the warps to differ, they would wait on the ring for ever.
  static INLINE void agree(Block& block) {
    int* count = (int*)work_area() - 2;
    if (threadIdx.x == 0) block.poll(), *count = min((u32)__ldcg(&groups_of(block).count), GROUPED_ROWS / 8);
    __syncthreads();
    block.row_blocks = *count;
    __syncthreads();
  }
};
