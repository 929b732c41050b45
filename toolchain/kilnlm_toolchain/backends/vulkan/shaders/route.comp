// `Route`. A workgroup takes a row, and ranks its experts by counting those ahead of each.
const uint EXPERTS = SCORES_WIDTH, USED = Y_WIDTH / 2;
shared float keys[EXPERTS], shares[EXPERTS];
shared uint best[USED];

void main() {
  uint row = group.x;
  if (row >= row_count()) return;
  float top = LOWEST, total = 0;
  for (uint i = thread; i < EXPERTS; i += THREADS) top = max(top, keys[i] = get(scores, row, i));
  if (thread < USED) best[thread] = 0;  // scores that are NaN leave gaps
  if (SIGMOID == 0) top = largest_of_all(top);
  for (uint i = thread; i < EXPERTS; i += THREADS) {
    total += shares[i] = SIGMOID != 0 ? sigmoid(keys[i]) : exp(keys[i] - top);
#ifdef HAS_BIASES
    keys[i] = shares[i] + biases.at[i];
#endif
  }
  total = SIGMOID != 0 || NORMALISE != 0 ? 1 : sum_of_all(total);
  barrier();
  for (uint i = thread; i < EXPERTS; i += THREADS) {
    uint rank = 0;
    float key = keys[i];
    for (uint other = 0; other < EXPERTS; other++) rank += uint(other < i ? keys[other] >= key : keys[other] > key);
    if (rank < USED) best[rank] = i;
  }
  barrier();
  if (thread >= USED) return;
  if (NORMALISE != 0) {
    total = 0;
    for (uint rank = 0; rank < USED; rank++) total += shares[best[rank]];
  }
  float share = shares[best[thread]] / total;
#ifdef HAS_SCALES
  share *= scales.at[best[thread]];
#endif
  put(y, row, thread, best[thread]), put(y, row, USED + thread, share);
}
