// `decode`, sampled. A step takes three dispatches: all ops but the head, the logits, and the choice.
// @sample_run holds ${run} such steps, as a call waits for the GPU. Those after the last one return at once.

util.func private @some_samples(%count: index, %first: index, %length: index, %records_view: !hal.buffer_view, %state_view: !hal.buffer_view) -> !hal.buffer_view
    attributes {inlining_policy = #util.inline.never} {
  %size = hal.buffer_view.dim<%state_view : !hal.buffer_view>[0] : index
  %words = hal.buffer_view.dim<%records_view : !hal.buffer_view>[1] : index
  %state = hal.tensor.import %state_view : !hal.buffer_view -> tensor<?xi8>{%size}
  %records = hal.tensor.import %records_view : !hal.buffer_view -> tensor<?x?xi32>{%count, %words}
  %wanted = arith.addi %count, %count : index
  %unused, %done = util.call @sample_run(%count, %wanted, %first, %length, %words, %records, %state)
      : (index, index, index, index, index, tensor<?x?xi32>, tensor<?xi8>) -> (tensor<?x${vocab}xf32>, tensor<?xi8>)
  %view = hal.tensor.export %done : tensor<?xi8>{%size} -> !hal.buffer_view
  util.return %view : !hal.buffer_view
}

util.func private @run_sample(%rows: tensor<3x?xi32>, %steps: i32, %stop: ${stop}, %records: tensor<?x?xi32>, %state: tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %run = arith.constant ${run} : index
  %before_head = arith.constant ${ops_before_head} : i32
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %lines = tensor.dim %records, %c0 : tensor<?x?xi32>
  %words = tensor.dim %records, %c1 : tensor<?x?xi32>
  %length = arith.index_cast %steps : i32 to index
  %ready = util.call @start_decoding(%rows, %steps, %before_head, %stop, %state) : (tensor<3x?xi32>, i32, i32, ${stop}, tensor<?xi8>) -> tensor<?xi8>
  %records_view = hal.tensor.export %records : tensor<?x?xi32>{%lines, %words} -> !hal.buffer_view
  %ready_view = hal.tensor.export %ready : tensor<?xi8>{%size} -> !hal.buffer_view
  %last = scf.for %first = %c0 to %length step %run iter_args(%view = %ready_view) -> !hal.buffer_view {
    %next = util.call @some_samples(%count, %first, %length, %records_view, %view) : (index, index, index, !hal.buffer_view, !hal.buffer_view) -> !hal.buffer_view
    scf.yield %next : !hal.buffer_view
  }
  %done = hal.tensor.import %last : !hal.buffer_view -> tensor<?xi8>{%size}
  %tokens, %taken = util.call @decoded(%count, %steps, %done) : (index, i32, tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>)
  util.return %tokens, %taken, %done : tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>
}
