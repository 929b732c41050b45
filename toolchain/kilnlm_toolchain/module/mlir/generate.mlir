// Up to `budget` greedy tokens after the prompt. It stops after an end token, at ${longest} tokens, or when the context is full.
util.func public @${name}(%prompt: tensor<?xi32>, %budget: i32) -> tensor<?xi32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %bad_row = arith.constant ${bad_row} : i32
  %yes = arith.constant true
  %lean = arith.constant ${lean}
  %longest = arith.constant ${longest} : index
  %chunk = arith.constant ${chunk} : index
  %context = arith.constant ${context} : index
  %length = tensor.dim %prompt, %c0 : tensor<?xi32>
  // With LongRoPE a short text ends at its first token past the short context, as it must then start afresh.
  %short = arith.constant ${short_context} : index
  %long = arith.cmpi sgt, %length, %short : index
  %vocab = arith.constant ${vocab} : i32
  %zero = arith.constant 0 : i32
  %mark = arith.select %long, %vocab, %zero : i32
  %short_end = arith.addi %short, %c1 : index
  %own_end = arith.select %long, %context, %short_end : index
  %text_end = arith.minsi %own_end, %context : index
  %room = arith.subi %text_end, %length : index
  %wanted = arith.index_cast %budget : i32 to index
  %most = arith.minsi %longest, %room : index
  %allowed = arith.minsi %wanted, %most : index
  %least = arith.minsi %allowed, %length : index
  %runnable = arith.cmpi sgt, %least, %c0 : index
  cf.assert %runnable, "generate needs a prompt of at least 1 and fewer than ${context} tokens, and a budget of at least 1"

  // Prefill all but the last token, which starts the decoding.
  %last = arith.subi %length, %c1 : index
  %positions = arith.addi %last, %allowed : index
  %empty = util.call @fixed_state(%c1, %positions, %yes, %lean) : (index, index, i1, i1) -> tensor<?xi8>
  %size = tensor.dim %empty, %c0 : tensor<?xi8>
  // IREE would copy a tensor on each turn of the loop, and it miscompiles an scf.for that carries a view.
  %empty_view = hal.tensor.export %empty : tensor<?xi8>{%size} -> !hal.buffer_view
  cf.br ^next(%c0, %empty_view : index, !hal.buffer_view)

^next(%start: index, %view: !hal.buffer_view):
  %more = arith.cmpi slt, %start, %last : index
  cf.cond_br %more, ^prefill, ^decode

^prefill:
  %before = hal.tensor.import consume %view : !hal.buffer_view -> tensor<?xi8>{%size}
  %left = arith.subi %last, %start : index
  %count = arith.minsi %left, %chunk : index
  %rows = util.call @rows_of(%prompt, %start, %count, %mark) : (tensor<?xi32>, index, index, i32) -> tensor<3x?xi32>
  %next, %after = util.call @run_prefill(%rows, %before) : (tensor<3x?xi32>, tensor<?xi8>) -> (tensor<1xi32>, tensor<?xi8>)
  %after_view = hal.tensor.export %after : tensor<?xi8>{%size} -> !hal.buffer_view
  %end = arith.addi %start, %count : index
  %token = flow.tensor.load %next[%c0] : tensor<1xi32>
  %refused = arith.cmpi eq, %token, %bad_row : i32
  cf.cond_br %refused, ^refuse, ^next(%end, %after_view : index, !hal.buffer_view)

^refuse:
  %refusal = flow.tensor.splat %bad_row : tensor<?xi32>{%c1}
  util.return %refusal : tensor<?xi32>

^decode:
  %answer = util.call @answer(%prompt, %allowed, %view) : (tensor<?xi32>, index, !hal.buffer_view) -> tensor<?xi32>
  util.return %answer : tensor<?xi32>
}
