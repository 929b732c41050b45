// The tokens after a prompt of which all but the last token is cached, in one run.
util.func private @answer(%prompt: tensor<?xi32>, %allowed: index, %view: !hal.buffer_view) -> tensor<?xi32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %length = tensor.dim %prompt, %c0 : tensor<?xi32>
  %last = arith.subi %length, %c1 : index
  %size = hal.buffer_view.dim<%view : !hal.buffer_view>[0] : index
  %state = hal.tensor.import consume %view : !hal.buffer_view -> tensor<?xi8>{%size}
  %row = util.call @rows_of(%prompt, %last, %c1, %zero) : (tensor<?xi32>, index, index, i32) -> tensor<3x?xi32>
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
