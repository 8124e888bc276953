version: 1
effort: fast
bits: {weights: 8, activations: 8}
observer: {name: percentile, percentile: 99.9}
methods: {rounding: true}
Gemm: {granularity: tensor}
max_samples: 64
gates: {min_sqnr_db: 15}
