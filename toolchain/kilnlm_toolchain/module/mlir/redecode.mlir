// Output i is the greedy successor of tokens 0..i.
util.func public @${name}(%tokens: tensor<1x${seq}xi32>) -> tensor<${seq}xi32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %seq = arith.constant ${seq} : index
  %mark = arith.constant ${seq_mark} : i32
  %no = arith.constant false
  %lean = arith.constant ${lean}
  %flat = flow.tensor.reshape %tokens : tensor<1x${seq}xi32> -> tensor<?xi32>{%seq}
  %rows = util.call @rows_of(%flat, %c0, %seq, %mark) : (tensor<?xi32>, index, index, i32) -> tensor<3x?xi32>
  %state = util.call @fixed_state(%c1, %seq, %no, %lean) : (index, index, i1, i1) -> tensor<?xi8>
  %any, %after = util.call @run_successors(%rows, %state) : (tensor<3x?xi32>, tensor<?xi8>) -> (tensor<?xi32>, tensor<?xi8>)
  %successors = flow.tensor.reshape %any : tensor<?xi32>{%seq} -> tensor<${seq}xi32>
  util.return %successors : tensor<${seq}xi32>
}
