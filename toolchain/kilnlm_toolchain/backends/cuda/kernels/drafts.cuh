// The ends of the rounds in which a model's own head drafts. `step.cuh` gives their order.
#pragma once
#include "block.cuh"

// The last op of a draft's step, for one row.
struct ChooseDraft : Stage {
  static INLINE int tasks(const Block&, const PlacedOp&) { return 1; }

  static INLINE void run(Block& block, const PlacedOp&, int) {
    Control& control = block.control();
    block.wait();
    if (thread() > 0) return;
    int row = block.first_row, token = winner_token(__ldcg(block.winners() + row));
    block.winners()[row] = 0;
    if (control.drafting == ALONE) {
      block.output[block.step * control.rows + row] = block.tokens()[row] = token;
      if (token < 0) control.step_limit = block.step + 1;
      return;
    }
    // The penalties of later rows find their earlier tokens in the output.
    block.tokens()[row + 1] = token = max(token, 0);
    if (block.step + row < control.steps) block.output[(block.step + row) * control.token_words()] = token;
  }
};

// After the choice of a checked draft: its tokens count up to the first that was not guessed. A lane takes a row.
struct Accept : Stage {
  static INLINE int tasks(const Block& block, const PlacedOp&) { return block.control().drafting == CHECKED; }

  static INLINE void run(Block& block, const PlacedOp&, int) {
    Control& control = block.control();
    block.wait();
    if (warp() > 0) return;
    int rows = min(block.end_row, control.steps - block.step), row = min(lane(), rows - 1);
    int token = __ldcg(block.output + (block.step + row) * control.token_words()), guess = __ldcg(block.tokens() + row + 1);
    bool stops = token < 0;
    UNROLL for (int i = 0; i < STOP_TOKENS; i++) stops |= token == control.stop[i];
    if (lane() != __ffs(__ballot_sync(ALL_LANES, stops || row == rows - 1 || token != guess)) - 1) return;
    block.tokens()[0] = token;
    control.given = block.step + row + 1, atomicAdd(&control.rounds, 1);
    if (stops) control.step_limit = block.step + row + 1;
  }
};
