// The last op of a step: gives each row its token, which the next step embeds.
//
// The head has left each row's greedy choice among the winners, and its logits if more than that is wanted.
// Output: int[steps][rows - skip][words], as `kilnlm_runtime.bundle.abi` describes it.
#pragma once
#include "adjust.cuh"
#include "block.cuh"
#include "likelihood.cuh"

struct Choose : TaskPerRow {
  static constexpr int WORK_BYTES =
      most(sizeof(Draw::Groups), most(sizeof(Adjustment::Shared), sizeof(Likelihood::Shared)));

  static INLINE void run(Block& block, const PlacedOp&, int task) {
    Control& control = block.control();
    int stop = control.stop[lane() % STOP_TOKENS], words = control.token_words();
    int skip = control.skip, wanted = control.rows - skip;
    bool plain = control.is_plain();
    NO_UNROLL for (int row = block.first_row + task; row < block.end_row; row += block.blocks) {
      block.wait();
      int* out = block.output + ((u64)block.step * wanted + row - skip) * words;
      int token = winner_token(__ldcg(block.winners() + row));
      if (!plain && token >= 0)
        token = with_options(block, block.logits(row - block.first_row), row - skip, block.step, token, out);
      sync_workers();
      if (warp() > 0) continue;
      NO_UNROLL for (int i = lane(); i < (token < 0 ? words : 1); i += 32) out[i] = token;
      if (token < 0 || token == stop) control.step_limit = block.step + 1;
      if (lane() == 0) block.tokens()[row] = token, block.winners()[row] = 0;
    }
  }

 private:
  // Warp 0 gets the token, and writes the words after it. `line` is the row's among records and masks.
  static INLINE int with_options(const Bindings& call, float* logits, int line, int step, int best, int* out) {
    const Control& control = call.control();
    const int* words = call.records + (u64)line * control.record_words;
    SamplingRecord record = control.record_words ? *(const SamplingRecord*)words : SamplingRecord{};
    float draw = control.record_words ? __int_as_float(words[SAMPLING_FIELDS + step]) : 0;
    float* weights = logits + PADDED_VOCAB;
    const u32* mask = control.masked ? call.masks + line * Adjustment::MASK_WORDS : nullptr;
    Adjustment adjustment{record, words + SAMPLING_FIELDS + control.steps, mask, weights};

    int token = best;
    if (adjustment.is_needed()) {
      long long step_words = (control.rows - control.skip) * control.token_words();
      token = adjustment.apply(logits, step,
          [&](int earlier) { return max(0, __ldcg(out + (earlier - step) * step_words)); });
    }
    if (token < 0) return token;
    if (record.temperature >= COLDEST) {
      Draw drawing{weights};
      drawing.weigh(adjustment.is_needed() ? weights : logits, token, record.temperature);
      token = drawing.token(record, draw);
    }
    if (control.alternatives >= 0) {
      sync_workers();
      Likelihood likelihood(logits, best, control.alternatives > 0);
      if (thread() == 0) out[1] = likelihood.bits_of(__ldcg(logits + token));
      if (warp() == 0) likelihood.list(control.alternatives, out + 2);
    }
    return token;
  }
};
