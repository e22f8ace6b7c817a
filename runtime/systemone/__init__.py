"""`POST /v1/systemone`: questions about a state, answered from the logprobs of their labels."""
