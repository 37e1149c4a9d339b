# GRPO teaches SmolLM2-135M-Instruct to add and subtract numbers under 25:
#   sat train examples/configs/grpo-arithmetic.yaml
# val_reward is the share of right answers on pairs of numbers that it never trains on. Read runs/grpo/samples.md too.
# For problems of your own, pass train_data=FILE, with the columns question and answer.
task: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
reward: numeric_match
train_data: generated:arithmetic
split: 80,20
max_new_tokens: 24
train_iters: 40
eval_interval: 10
save: runs/grpo
