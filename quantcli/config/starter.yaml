# Settings for quantcli. Flags beat this file, which beats the defaults.
# Uncomment what you need: a key that the command would ignore is an error.
# Paths are relative to this file. Check it with: quantcli config check FILE
version: 1

## Every command

# gates:                        # a result that misses one is not written, and the exit code is 1
#   min_agreement: 0.98         # the share of answers that stay the same
#   min_sqnr_db: 20             # each output's signal-to-noise ratio
#   max_size_ratio: 0.3
#   max_latency_ratio: 1.0
# task: auto                    # what the model does, such as classification or embedding
# graphs: [model.onnx]          # the files to take, if a folder has several
# data:
#   image: imagenet             # or yolo, or a mapping with resize, crop, mean, std and more
# max_samples: 256              # use at most this many samples, drawn at random
# show_samples: false           # let pictures and text from the data into reports
# seed: 0

## calibrate and quant-embedding

# target: ort-cpu               # ort-cpu, ort-vnni, symmetric; calibrate also web, qnn, tensorrt
# bits: 8                       # 4, 8, 16, or {weights: 4, activations: float}
# quantize_op_types: [Conv, Gemm, MatMul, Gather]   # quant-embedding: only Gather and its kinds
# threshold: 6.0                # clip to +-6: activations in calibrate, tables in quant-embedding
# codec: auto                   # tables: auto, abs_max, log, row, block, codebook
# effort: balanced              # fast, balanced
# exclude: ["/head/*"]          # layers to leave in float
# overrides:                    # later ones win
#   - {match: "/encoder/layer.0/*", bits: 16}

## calibrate

# tune: {enabled: true}         # change single layers until all gates hold
# float_layers: true            # layers may compute in float, where that is faster or safer
# float_type: float32           # float16 converts what is not quantized
# activation_scales: static     # static, dynamic
# observer: auto                # abs_max, min_max, avg, percentile, entropy, mse, pact
# activation_dtype: uint8       # uint8, int8, auto
# granularity: channel          # weights: channel, tensor
# mode: smart                   # smart, full
# methods: {sequential: false}  # switch an accuracy method on or off
# Conv:                         # a section for one operator type
#   observer: {name: percentile, percentile: 99.99}

## calibrate and fuse

# shapes: {images: 1x3x320x320} # fix an input's shape
# fusion:
#   disable: [pad_conv]
