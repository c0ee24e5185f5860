"""Speculative decoding: a drafter guesses the next tokens, and one step computes them all.

Each token is still sampled from the model's own logits, by the sequence's own sampler. A guess
only decides whether the next row of logits may be used, so no drafter can change a reply.
"""
