util.global private @end_tokens = #flow.parameter.named<"${scope}"::"${end_tokens}"> : ${stop}

// The rows for `count` tokens of slot 0, from position `start` on.
util.func private @rows_of(%prompt: tensor<1x?xi32>, %start: index, %count: index) -> tensor<3x?xi32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0 : i32
  %length = tensor.dim %prompt, %c1 : tensor<1x?xi32>
  %counting = arith.constant dense<${positions}> : tensor<1x${context}xi32>
  %tokens = flow.tensor.slice %prompt[%c0, %start for %c1, %count] : tensor<1x?xi32>{%length} -> tensor<1x?xi32>{%count}
  %positions = flow.tensor.slice %counting[%c0, %start for %c1, %count] : tensor<1x${context}xi32> -> tensor<1x?xi32>{%count}
  %blank = flow.tensor.splat %zero : tensor<3x?xi32>{%count}
  %partial = flow.tensor.update %tokens, %blank[%c0, %c0] : tensor<1x?xi32>{%count} -> %blank as tensor<3x?xi32>{%count}
  %rows = flow.tensor.update %positions, %partial[%c2, %c0] : tensor<1x?xi32>{%count} -> %partial as tensor<3x?xi32>{%count}
  util.return %rows : tensor<3x?xi32>
}

// Up to `budget` greedy tokens after the prompt. It stops after an end token, or when the context is full.
util.func public @generate(%prompt: tensor<?xi32>, %budget: i32) -> tensor<?xi32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  %chunk = arith.constant ${chunk} : index
  %context = arith.constant ${context} : index
  %length = tensor.dim %prompt, %c0 : tensor<?xi32>
  %room = arith.subi %context, %length : index
  %wanted = arith.index_cast %budget : i32 to index
  %allowed = arith.minsi %wanted, %room : index
  %least = arith.minsi %allowed, %length : index
  %runnable = arith.cmpi sgt, %least, %c0 : index
  cf.assert %runnable, "generate needs a prompt of at least 1 and fewer than ${context} tokens, and a budget of at least 1"

  // Prefill all but the last token, which starts the decoding.
  %tokens = flow.tensor.reshape %prompt : tensor<?xi32>{%length} -> tensor<1x?xi32>{%length}
  %last = arith.subi %length, %c1 : index
  %empty = util.call @run_new_state(%one) : (i32) -> tensor<?xi8>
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
  %rows = util.call @rows_of(%tokens, %start, %count) : (tensor<1x?xi32>, index, index) -> tensor<3x?xi32>
  %unused, %after = util.call @run_prefill(%rows, %before) : (tensor<3x?xi32>, tensor<?xi8>) -> (tensor<1xi32>, tensor<?xi8>)
  %after_view = hal.tensor.export %after : tensor<?xi8>{%size} -> !hal.buffer_view
  %end = arith.addi %start, %count : index
  cf.br ^next(%end, %after_view : index, !hal.buffer_view)

^decode:
  %state = hal.tensor.import consume %view : !hal.buffer_view -> tensor<?xi8>{%size}
  %row = util.call @rows_of(%tokens, %last, %c1) : (tensor<1x?xi32>, index, index) -> tensor<3x?xi32>
  %steps = arith.index_cast %allowed : index to i32
  %stop = util.global.load @end_tokens : ${stop}
  %decoded, %taken, %final = util.call @run_decode(%row, %steps, %stop, %state)
      : (tensor<3x?xi32>, i32, ${stop}, tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>)
  %taken_i32 = flow.tensor.load %taken[%c0] : tensor<1xi32>
  %new = arith.index_cast %taken_i32 : i32 to index
  %flat = flow.tensor.reshape %decoded : tensor<?x?xi32>{%allowed, %c1} -> tensor<?xi32>{%allowed}
  %answer = flow.tensor.slice %flat[%c0 for %new] : tensor<?xi32>{%allowed} -> tensor<?xi32>{%new}
  util.return %answer : tensor<?xi32>
}
