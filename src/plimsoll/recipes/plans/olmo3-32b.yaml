# A worked example from bare numbers: the pretraining of OLMo 3 32B.
#   plimsoll plan olmo3-32b
params: 32233522176      # python config/param_count.py --model config/olmo3-32b.json
tokens: 5.5T
seq_len: 8192
batch_tokens: 8388608

gpu: H100
gpus: 1024
engine: zero3
tokens_per_sec: 1960

# Ideally the run takes 31.7 days. It took 44.5, in these two stretches of days x GPUs.
segments: [9.5x512, 35x1024]
price: 2
