"""A model behind HTTP: Megatron's PUT /api, and OpenAI's completions."""
