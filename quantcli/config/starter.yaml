# Settings for quantcli. Flags beat this file, which beats the defaults.
# Uncomment what you need: a key that the command would ignore is an error.
# Paths are relative to this file. Check it with: quantcli config check FILE
version: 1

## Every command

# gates:                        # a result that misses one is not written, and the exit code is 1
#   min_sqnr_db: 20
#   min_top1_agreement: 0.99
#   max_size_ratio: 0.3
# data:
#   image: imagenet             # or a mapping with resize, crop, mean, std, channel_order, layout
# max_samples: 256              # use at most this many samples, drawn at random
# seed: 0

## calibrate and quant-embedding

# quantize_op_types: [Conv, Gemm, MatMul, Gather]   # quant-embedding: only Gather and its kinds
# bits: 8                       # 4, 8, 16, or {weights: 4, activations: float}
# threshold: 6.0                # clip to +-6: activations in calibrate, tables in quant-embedding
# codec: auto                   # tables: auto, abs_max, log, row, block, codebook
# effort: balanced              # fast, balanced
# target: ort-cpu               # ort-cpu, ort-vnni, symmetric
# exclude: ["/head/*"]          # layers to leave in float
# overrides:                    # later ones win
#   - {match: "/encoder/layer.0/*", bits: 16}

## calibrate

# observer: auto                # abs_max, min_max, avg, percentile, entropy, mse, pact
# activation_dtype: uint8       # uint8, int8, auto
# granularity: channel          # weights: channel, tensor
# mode: smart                   # smart, full
# Conv:                         # a section for one operator type
#   observer: {name: percentile, percentile: 99.99}

## calibrate and fuse

# fusion:
#   disable: [pad_conv]
