"""Importing this gives Hugging Face Transformers the `attn_implementation` and `experts_implementation` "treadle"."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from .attention import attention
from .experts import experts
from .masks import make_mask

AttentionInterface.register("treadle", attention)
AttentionMaskInterface.register("treadle", make_mask)
ExpertsInterface.register("treadle", experts)
