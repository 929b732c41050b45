// One block of the step kernel, and the barrier between ops.
//
// The barrier is one counter that only grows. Each block that had tasks in an op adds 1 when it is done,
// and every block knows how many those are. A block with no task in an op neither waits nor arrives.
#pragma once
#include "ring.cuh"

constexpr int WAIT_LIMIT = 1 << 23;  // reads of the counter: a few seconds

struct Block : Memory {
  Ring ring;
  int blocks, capacity;
  int first_row, end_row, step = 0;
  int slot, position;  // in lane i: those of row i, at step 0
  int last_position;   // the greatest of them
  u32 expected = 0;    // arrivals, once every op so far is complete
  u32 needed = 0;      // arrivals that the current op waits for
  u32 seen = 0;

  INLINE Block(const u8* weights, u8* state, int work_bytes, int first_row)
      : Memory{weights, state}, ring(work_bytes), first_row(first_row) {
    blocks = min(control().blocks, gridDim.x);
    capacity = control().capacity;
    end_row = control().rows;
    slot = slots()[lane()];
    position = positions()[lane()];
    if (lane() >= end_row) slot = position = -1;
    last_position = (int)lanes_max<32>(position);
  }

  // This block's first task in an op. It has none if that is past the op's last.
  INLINE int first_task(const Record& op) const {
    int task = blockIdx.x - op.first_task % blocks;
    return task < 0 ? task + blocks : task;
  }

  // Returns when the op's inputs are ready, and all workers are here. After a timeout, no block waits
  // again: the step runs out on wrong values, which are never reported.
  INLINE void wait() {
    if (threadIdx.x == 0) {
      for (int reads = 1; seen < needed; reads++) {
        asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(&control().arrivals) : "memory");
        if (reads % 1024 == 0 && (reads == WAIT_LIMIT || __ldcv(&control().failed))) {
          atomicExch(&control().failed, 1);
          seen = ~0u;
        }
      }
    }
    sync_workers();
  }

  INLINE void arrive() {
    sync_workers();
    // Not thread 0, which need not sit out the fence before it starts on the next op.
    if (threadIdx.x == THREADS - 32)
      asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(&control().arrivals) : "memory");
  }
};

// What a kind of op has, unless it says otherwise. Each also has `run(block, op, first task)`.
struct TaskPerRow {
  static constexpr int WORK_BYTES = 0, PIECE_BYTES = 0;
  static INLINE int tasks(const Block& block) { return block.end_row; }
  static INLINE void fetch(Block&, const Record&, int) {}
};
