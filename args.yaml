per_device_train_batch_size: 16
bf16: yes
deepspeed: ds.json
activation_gb_per_sample: 1
