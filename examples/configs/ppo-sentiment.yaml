# PPO teaches distilgpt2 to continue prompts positively, in about ten minutes on two CPU cores:
#   sat train examples/configs/ppo-sentiment.yaml
# Then read runs/ppo-sentiment/samples.md. For prompts of your own, pass train_data=prompts.txt.
task: ppo
model: distilbert/distilgpt2
reward: distilbert/distilbert-base-uncased-finetuned-sst-2-english  # its probability of POSITIVE
train_data: generated
split: 80,20
max_new_tokens: 16
train_iters: 16
lr: 1e-3
kl_coef: 0.01
eval_interval: 16
perplexity_data: examples/data/prose.txt
save: runs/ppo-sentiment
