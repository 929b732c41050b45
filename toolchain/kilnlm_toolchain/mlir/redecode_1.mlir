// Output i is the greedy successor of tokens 0..i. The rows are the tokens, slot 0, and 0, 1, 2, ...
util.func public @redecode(%tokens: tensor<1x${seq}xi32>) -> tensor<${seq}xi32> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0 : i32
  %positions = arith.constant dense<${positions}> : tensor<1x${seq}xi32>
  %blank = flow.tensor.splat %zero : tensor<3x${seq}xi32>
  %partial = flow.tensor.update %tokens, %blank[%c0, %c0] : tensor<1x${seq}xi32> -> %blank as tensor<3x${seq}xi32>
  %rows = flow.tensor.update %positions, %partial[%c2, %c0] : tensor<1x${seq}xi32> -> %partial as tensor<3x${seq}xi32>
  %successors = util.call @run_redecode(%rows) : (tensor<3x${seq}xi32>) -> tensor<${seq}xi32>
  util.return %successors : tensor<${seq}xi32>
}
