// All rounds in one dispatch. The kernel knows which is the last.
util.func private @run_steps(%one: index, %few: index, %steps: i32, %turns: tensor<1xi32>,
    %records: tensor<?x?xi32>, %masks: tensor<?x?xi32>, %state: tensor<?xi8>, %out: tensor<?xi32>) -> (tensor<?xi8>, tensor<?xi32>) {
  %many = arith.constant 1 : index
  %first = arith.constant 0 : i32
  %endless = arith.constant 2147483647 : i32
  %after, %written = util.call @launch(%one, %few, %many, %first, %endless, %records, %masks, %state, %out)
      : (index, index, index, i32, i32, tensor<?x?xi32>, tensor<?x?xi32>, tensor<?xi8>, tensor<?xi32>) -> (tensor<?xi8>, tensor<?xi32>)
  util.return %after, %written : tensor<?xi8>, tensor<?xi32>
}
