// What `calls.cuh` is to a decoder, for an encoder. A row's slot is the first row of its text.
#pragma once
#include "opening.cuh"

// By one warp. Returns whether every length is possible.
INLINE bool find_text_starts(const Memory& memory, const int* lengths, int texts) {
  bool good = true;
  for (int first = 0, start = 0; first < texts; first += 32) {
    int text = first + lane(), length = text < texts ? lengths[text] : 0;
    good &= text >= texts || (length > 0 && length <= CONTEXT && length % most(POOL_GROUP, 1) == 0);
    int end = start + lanes_running_sum(good ? length : 0);
    if (text < texts) memory.text_starts()[text + 1] = end;
    start = min(__shfl_sync(ALL_LANES, end, 31), CHUNK + 1);
  }
  return good;
}

// One block. There are at most as many texts as tokens.
KERNEL(LOAD_THREADS) load_texts(const int* tokens, const int* lengths, u8* state, int count, int texts) {
  Memory memory{nullptr, state};
  Control& control = memory.control();
  for (int i = threadIdx.x; i < MAX_SPLIT_RESULTS; i += LOAD_THREADS) control.finished_splits[i] = 0;
  control.segments = memory.text_starts()[0] = 0;
  bool good = __syncthreads_and(warp() > 0 || find_text_starts(memory, lengths, texts));
  good &= memory.text_starts()[texts] == count;
  for (int text = warp(), all = good ? texts : 0; text < all; text += LOAD_THREADS / 32) {
    int start = memory.text_starts()[text], length = lengths[text];
    _Pragma("unroll 4") for (int position = lane(); position < length; position += 32) {
      int row = start + position;
      u32 token = tokens[row], segment = tokens[count + row];
      good &= token < TOKEN_IDS && segment < SEGMENT_IDS;
      memory.tokens()[row] = token, memory.slots()[row] = start, memory.positions()[row] = position;
      memory.aheads()[row] = length - 1 - position, memory.line(MARKS)[row] = segment;
    }
    for (int position = lane() * SEGMENT_ROWS; position < length; position += 32 * SEGMENT_ROWS)
      memory.segments()[atomicAdd(&control.segments, 1)] =
          {start + position, min(SEGMENT_ROWS, length - position), start, position};
  }
  good = __syncthreads_and(good);
  if (threadIdx.x > 0) return;

  control.result = HIDDEN, control.arithmetic = AS_PROMPT, control.drafting = NO_DRAFTS, control.rows = count;
  control.results = POOL_GROUP ? count / most(POOL_GROUP, 1) : texts;
  control.skip = control.last_position = 0, control.ops = OPS, control.steps = control.step_limit = 1;
  control.fault = good ? 0 : BAD_ROW, control.arrivals = FIRST_ARRIVAL;
}

// A fault fills the output; read as a float, its code is a NaN.
KERNEL(THREADS) report_texts(u8* state, float* output, int size, int end_op) {
  Memory memory{nullptr, state};
  memory.room = Memory::room_for(memory.control().rows);
  int fault = memory.control().fault;
  for (int i = blockIdx.x * THREADS + threadIdx.x; i < size && (fault || end_op >= OPS); i += gridDim.x * THREADS)
    output[i] = fault ? __int_as_float(fault) : memory.activation(RESULT, WIDTH, i / WIDTH)[i % WIDTH];
}
