"""The model and the prompt that the benchmarks and the case studies have in common."""

GPT2 = "openai-community/gpt2"
SALLY = "I always loved visiting Aunt Sally. Whenever I was feeling sad, Aunt"
