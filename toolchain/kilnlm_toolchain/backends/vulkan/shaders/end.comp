// Ends a turn that chose tokens: readies the rows of the next, or tells the host that the call is done.
#include "call.glsl"

shared uint stops;

bool ends(int token) {
  bool found = token < 0;
  for (uint i = 0; i < STOP_TOKENS; i++) found = found || token == control.stop[i];
  return found;
}

// The tokens of a check count up to the first that its draft missed. Returns whether the answer has ended.
bool accept() {
  uint rows = CALLED(COUNT), taken = 0;
  bool ended;
  int token;
  do {
    token = SharedInts(winners).at[taken++];
    ended = ends(token) || control.given + taken == CALLED(STEPS);
  } while (!ended && taken < rows && token == control.line[taken]);
  for (uint i = taken * CALLED(WORDS); i < min(rows, CALLED(STEPS) - control.given) * CALLED(WORDS); i++)
    token_words(control.given, 0).at[i] = NO_TOKEN;
  for (uint row = 1; row < rows; row++) control.rows[row].position += taken;
  control.line[0] = token, control.given += taken;
  token_words(CALLED(STEPS), 0).at[0] = int(++control.rounds);
  return ended;
}

void main() {
  uint wanted = control.wanted;
  if (wanted == 0 || gives_logits()) return;
  if (thread == 0) stops = 0;
  sync_memory();
  for (uint row = thread; !in_rounds() && row < wanted; row += THREADS) {
    if (ends(SharedInts(winners).at[row])) stops = 1;
    control.rows[row].token = SharedInts(winners).at[row], control.rows[row].position++;
  }
  sync_memory();
  if (thread > 0) return;
  bool done = false;
  if (!in_rounds()) done = ++control.given == CALLED(STEPS) || stops != 0, control.drafted += uint(is_drafting());
  else if (is_drafting()) control.line[part_of_round() + 1] = max(SharedInts(winners).at[0], 0);
  else done = accept();
  control.turn++;
  if (done) control.count = control.wanted = 0, SharedInts(call).at[CALL_TAKEN] = int(control.given), SharedInts(call).at[CALL_DONE] = 1;
}
