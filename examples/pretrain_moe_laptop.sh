#!/bin/bash
# A small sparse Llama for a laptop's CPU: 2 of 16 experts for each token, with DeepSeek-V3's router and a shared expert.
# It trains on the source of Python's standard library, byte by byte, and then writes some.
#
#   bash pretrain_moe_laptop.sh
#
# OUT is the folder for the data, the metrics and the checkpoint. Further arguments are passed on as flags.
set -euo pipefail
out=${OUT:-out/moe}
mkdir -p "$out"
sources=$(python -c 'import glob, sysconfig; print(glob.escape(sysconfig.get_path("stdlib")) + "/*.py")')
python -m megac preprocess --input "$sources" --input-format whole --tokenizer-type ByteTokenizer --append-eod \
    --output-prefix "$out/stdlib" --overwrite

model=(
    --num-layers 3 --hidden-size 96 --num-attention-heads 3 --seq-length 128 --position-embedding-type rope
    --swiglu --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
    --make-vocab-size-divisible-by 16 --hidden-dropout 0 --attention-dropout 0
)
experts=(
    --num-experts 16 --moe-router-topk 2 --moe-ffn-hidden-size 64 --moe-shared-expert-intermediate-size 64
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-bias-update-rate 3e-3
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-3
)
data=(--tokenizer-type ByteTokenizer --data-path "$out/stdlib_text_document" --split 90,10,0)
schedule=(
    --micro-batch-size 16 --train-iters 600 --lr 4e-3 --min-lr 2e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05
    --adam-beta2 0.95 --weight-decay 0.1
)
output=(
    --log-interval 50 --moe-per-layer-logging --eval-interval 200 --eval-iters 10
    --metrics-file "$out/metrics.jsonl" --save "$out/checkpoint" --overwrite
)

python -m megac pretrain gpt "${model[@]}" "${experts[@]}" "${data[@]}" "${schedule[@]}" "${output[@]}" "$@"
python -m megac generate --load "$out/checkpoint" --prompt "def " --tokens-to-generate 124 --temperature 0.6 --seed 1
