"""The HTTP server of `megac serve`: Megatron's PUT /api, and OpenAI's POST /v1/completions."""
