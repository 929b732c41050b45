util.global private @weights = #flow.parameter.named<"${scope}"::"${parameter}"> : ${weights}
util.global private @mailbox = ${mailbox} : tensor<2xi32>

util.func private @open(%lean: i1, %blank: tensor<?xi8>) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %many = arith.constant 2048 : index
  %size = tensor.dim %blank, %c0 : tensor<?xi8>
  %lean_i32 = arith.extui %lean : i1 to i32
  %mailbox = util.global.load @mailbox : tensor<2xi32>
  %cleared = flow.dispatch @kernels::@clear_state[%c1, %c1](%mailbox, %blank, %lean_i32)
      : (tensor<2xi32>, tensor<?xi8>{%size}, i32) -> %blank{%size}
  %state = flow.dispatch @kernels::@count_multiprocessors[%many, %c1](%cleared) : (tensor<?xi8>{%size}) -> %cleared{%size}
  util.return %state : tensor<?xi8>
}
