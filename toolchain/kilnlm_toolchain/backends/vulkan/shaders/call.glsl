// A call is one or more turns, each a command buffer from begin.comp to end.comp. Turns after the last have no rows.
// A turn is a step, or one part of a round: a row of the draft, or the check of them all.
#define CALLED(name) control.call[CALL_##name]

bool in_rounds() { return CALLED(OUTPUT) == OUTPUT_ROUNDS; }
uint part_of_round() { return control.turn % CALLED(COUNT); }
bool is_drafting() {
  return in_rounds() ? part_of_round() + 1 < CALLED(COUNT) : CALLED(OUTPUT) >= OUTPUT_DRAFTS;
}
bool gives_logits() { return CALLED(OUTPUT) == OUTPUT_LOGITS || CALLED(OUTPUT) == OUTPUT_DRAFT_LOGITS; }

// The words of the token that the row of a record gets in a step.
SharedInts token_words(uint step, uint line) {
  return SharedInts(control.results + 4ul * CALLED(WORDS) * (step * (in_rounds() ? 1 : control.wanted) + line));
}
