// Sorts the rows' choices by expert, for GEMMs. One workgroup.
// `order` gets each `row * USED + choice`, and `tasks` (expert, start in `order`, length), and then empty ones.
shared uint counts[EXPERTS], starts[EXPERTS];

uint expert_of(uint pair) { return min(uint(get(routes, pair / USED, pair % USED)), EXPERTS - 1); }

void main() {
  uint pairs = row_count() * USED;
  OwnWords list = OwnWords(line(tasks, 0));
  for (uint expert = thread; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
  for (uint task = thread; task < 2 * pairs / ROWS + EXPERTS + 1; task += THREADS) list.at[task] = uvec4(0);
  sync_memory();
  for (uint pair = thread; pair < pairs; pair += THREADS) atomicAdd(counts[expert_of(pair)], 1);
  barrier();
  for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
    uint start = 0, task = 0;
    for (uint other = 0; other < expert; other++) start += counts[other], task += CEIL_DIV(counts[other], ROWS);
    starts[expert] = start;
    for (uint done = 0; done < counts[expert]; done += ROWS)
      list.at[task++] = uvec4(expert, start + done, min(counts[expert] - done, ROWS), 0);
  }
  barrier();
  for (uint pair = thread; pair < pairs; pair += THREADS)
    SharedInts(line(order, 0)).at[atomicAdd(starts[expert_of(pair)], 1)] = int(pair);
}
