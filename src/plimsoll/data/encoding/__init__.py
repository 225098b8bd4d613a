"""From rows to tokens: tokenizers, chat templates and loss masks."""
