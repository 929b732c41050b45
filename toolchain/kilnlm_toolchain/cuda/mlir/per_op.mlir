// @run_few with one dispatch for each op. Steps after the last one are dispatched too, and return at once.

util.func private @one_step(%count: index, %step: i32, %state_view: !hal.buffer_view) -> !hal.buffer_view
    attributes {inlining_policy = #util.inline.never} {
  %size = hal.buffer_view.dim<%state_view : !hal.buffer_view>[0] : index
  %state = hal.tensor.import %state_view : !hal.buffer_view -> tensor<?xi8>{%size}
  %done = util.call @run_ops(%count, %step, %state) : (index, i32, tensor<?xi8>) -> tensor<?xi8>
  %view = hal.tensor.export %done : tensor<?xi8>{%size} -> !hal.buffer_view
  util.return %view : !hal.buffer_view
}

util.func private @run_few(%count: index, %steps: i32, %state: tensor<?xi8>) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %first = hal.tensor.export %state : tensor<?xi8>{%size} -> !hal.buffer_view
  %last = scf.for %step = %zero to %steps step %one iter_args(%view = %first) -> !hal.buffer_view : i32 {
    %next = util.call @one_step(%count, %step, %view) : (index, i32, !hal.buffer_view) -> !hal.buffer_view
    scf.yield %next : !hal.buffer_view
  }
  %done = hal.tensor.import %last : !hal.buffer_view -> tensor<?xi8>{%size}
  util.return %done : tensor<?xi8>
}
