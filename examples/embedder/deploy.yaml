# A sentence encoder straight from the Hugging Face hub, with a dynamic batch and sequence length.
version: 1

models:
  embedder:
    source: {huggingface: sentence-transformers/all-MiniLM-L6-v2}
    inputs:
      input_ids: {shape: [{name: batch, max: 8}, {name: tokens, min: 1, max: 256}], dtype: int64}
      attention_mask: {shape: [{name: batch}, {name: tokens}], dtype: int64}
    samples: {python: sentences.py:samples}
    outputs:
      token_vectors: {from: last_hidden_state, min_cosine: 0.9999}
      pooler_output: {drop: true}

targets:
  server: {profile: host}
