util.global private @data = #flow.parameter.named<"${scope}"::"data"> : tensor<${size}xi8>

util.func public @run(%kind: i32) -> tensor<${out_words}xi32> {
  %workers = util.global.load @workers : index
  %data = util.global.load @data : tensor<${size}xi8>
  %out = flow.dispatch @kernels::@forward[%workers](%kind, %data) : (i32, tensor<${size}xi8>) -> tensor<${out_words}xi32>
  util.return %out : tensor<${out_words}xi32>
}
