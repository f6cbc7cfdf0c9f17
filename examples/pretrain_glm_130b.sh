#!/bin/bash
# GLM-130B's launch: 128.7 billion parameters on 768 GPUs, with TP 4 x PP 8 x DP 24.
#
#   DATA="corpus/part0 corpus/part1" MULTITASK=corpus/pairs OUT=glm-130b sbatch pretrain_glm_130b.sh
#
# DATA holds prefixes of token files in IceTokenizer's ids. Further arguments are passed on as flags.
# With LAUNCH="megac plan" and --world-size 768, it prints what the job will need.
#SBATCH --nodes=96
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
set -euo pipefail
read -ra launch <<< "${LAUNCH:-srun python -m megac pretrain}"
read -ra prefixes <<< "${DATA:?give the prefixes of the token files}"

mkdir -p "${OUT:?give a folder for checkpoints and logs}"
cat > "$OUT/deepspeed.json" <<'END'
{
  "train_micro_batch_size_per_gpu": 1,
  "train_batch_size": 4224,
  "gradient_clipping": 1.0,
  "zero_optimization": {"stage": 1},
  "fp16": {
    "enabled": true, "loss_scale": 0, "initial_scale_power": 16,
    "loss_scale_window": 200, "hysteresis": 2, "min_loss_scale": 1
  }
}
END

model=(
    --num-layers 70 --hidden-size 12288 --num-attention-heads 96 --ffn-hidden-size 32768
    --glu-activation geglu --deepnorm --position-embedding-type rotary
    --tokenizer-type IceTokenizer --make-vocab-size-divisible-by 768 --padded-vocab-in-softmax
    --init-method-std 0.0052 --shrink-embedding-gradient-alpha 0.1 --shrink-logit-embedding-gradient
)
data=(
    --glm --seq-length 2048 --length-per-sample 2000 --aggregated-samples-per-sequence 4
    --gpt-prob 0.7 --mask-prob 0.15 --average-block-length 3 --min-gmask-ratio 0.2
    --single-span-prob 0.02 --short-seq-prob 0.02
    --data-path "${prefixes[@]}" --split 949,50,1
    --multitask-data-path "${MULTITASK:?give a folder of prompts and answers}" --multitask-ratio 0.05
)
# The published run began with these rates, and halved both at step 26000.
schedule=(
    --train-samples 219726562 --rampup-batch-size 192 24 5493164
    --lr 8e-5 --min-lr 8e-6 --lr-decay-style cosine --lr-decay-samples 197753905 --lr-warmup-samples 1098632
    --adam-beta1 0.9 --adam-beta2 0.95 --adam-eps 1e-8 --weight-decay 0.1
)
layout=(
    --tensor-model-parallel-size 4 --pipeline-model-parallel-size 8 --pp-partition-method 'type:transformer|embedding'
    --checkpoint-activations --partition-activations --deepspeed_config "$OUT/deepspeed.json"
)
output=(
    --save "$OUT/checkpoints" --load "$OUT/checkpoints" --save-interval 100
    --log-interval 1 --eval-interval 1000 --eval-iters 3 --tensorboard-dir "$OUT/tensorboard"
)

"${launch[@]}" glm "${model[@]}" "${data[@]}" "${schedule[@]}" "${layout[@]}" "${output[@]}" "$@"
