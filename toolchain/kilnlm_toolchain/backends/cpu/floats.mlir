  // A tower's checks, within `@run` of encoder.mlir.
  %given_width = arith.constant ${width} : index
  %group = arith.constant ${group} : index
  %given_rows = tensor.dim %floats, %c0 : tensor<?x?xf32>
  %given_columns = tensor.dim %floats, %c1 : tensor<?x?xf32>
  %as_long = arith.cmpi eq, %given_rows, %count : index
  %as_wide = arith.cmpi eq, %given_columns, %given_width : index
  %shaped = arith.andi %as_long, %as_wide : i1
  cf.assert %shaped, "a tower takes ${width} floats for each token"
  %groups = arith.divui %count, %group : index
  %over = arith.remui %count, %group : index
  %whole = arith.cmpi eq, %over, %c0 : index
  cf.assert %whole, "a tower takes whole groups of ${group} tokens"
