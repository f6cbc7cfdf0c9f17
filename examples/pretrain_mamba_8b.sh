#!/bin/bash
# The 8B hybrid of Megatron's example: 24 Mamba, 4 attention and 28 MLP layers on 8 GPUs, with TP 4 x DP 2.
#
#   DATA="corpus/part0 corpus/part1" TOKENIZER=tokenizer.model OUT=hybrid-8b sbatch pretrain_mamba_8b.sh
#
# DATA holds the value of --data-path. TOKENIZER is a SentencePiece model; without one, the files may hold any ids below
# 256,000. Further arguments are passed on as flags.
# With LAUNCH="megac plan" and --world-size 8, it prints what the job will need.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
set -euo pipefail
read -ra launch <<< "${LAUNCH:-srun python -m megac pretrain}"
read -ra prefixes <<< "${DATA:?give the prefixes of the token files}"

tokenizer=(--tokenizer-type NullTokenizer --vocab-size 256000)
if [[ ${TOKENIZER:-} ]]; then
    tokenizer=(--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model "$TOKENIZER")
fi
model=(
    --num-layers 56 --hybrid-attention-ratio 0.08 --hybrid-mlp-ratio 0.5 --hidden-size 4096
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 --position-embedding-type none
    --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
    --hidden-dropout 0 --attention-dropout 0 --bf16
)
data=(--seq-length 4096 --data-path "${prefixes[@]}" --split 99,1,0 "${tokenizer[@]}")
# 300 billion tokens.
schedule=(
    --train-samples 73242188 --micro-batch-size 4 --global-batch-size 8
    --lr 2.5e-4 --min-lr 2.5e-5 --lr-decay-style cosine --lr-warmup-samples 50000 --lr-decay-samples 73192188
    --adam-beta1 0.9 --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1
)
layout=(--tensor-model-parallel-size 4 --sequence-parallel --use-distributed-optimizer)
output=(
    --save "${OUT:?give a folder for checkpoints and logs}/checkpoints" --load "$OUT/checkpoints" --save-interval 2000
    --log-interval 10 --eval-interval 2000 --eval-iters 32 --tensorboard-dir "$OUT/tensorboard"
)

"${launch[@]}" mamba "${model[@]}" "${data[@]}" "${schedule[@]}" "${layout[@]}" "${output[@]}" "$@"
