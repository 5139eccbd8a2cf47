"""The shapes of published models. They get random weights, so nothing is downloaded."""

from dataclasses import dataclass, field
from typing import Any

from seqkern.cli._accuracy import DTYPES

SPECIAL_TOKENS = 3  # The lowest ids, padding among them.


@dataclass(frozen=True)
class Model:
    """A class of transformers, and where its configuration differs from the default one."""

    name: str
    kind: str
    layers: int
    settings: dict[str, Any] = field(default_factory=dict)

    def build(self, device: str, dtype: str) -> Any:
        """Return it in evaluation mode, with the attention that transformers uses by default."""
        import torch
        import transformers

        kind = getattr(transformers, self.kind)
        config = kind.config_class(num_hidden_layers=self.layers, **self.settings)
        torch.manual_seed(0)
        with torch.device(device):
            model = kind._from_config(config, attn_implementation="sdpa", dtype=getattr(torch, DTYPES[dtype].name))
        return model.eval()


def _llama(name: str, layers: int, vocabulary: int, width: int, inner: int, heads: int, key_heads: int) -> Model:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 2**16}
    return Model(name, "LlamaForCausalLM", layers, sizes | attention | {"tie_word_embeddings": True, "pad_token_id": 0})


SMOLLM = _llama("SmolLM2-135M", layers=30, vocabulary=49152, width=576, inner=1536, heads=9, key_heads=3)
LLAMA = _llama("Llama-1B", layers=16, vocabulary=128256, width=2048, inner=8192, heads=32, key_heads=8)
BERT = Model("BERT-base", "BertModel", layers=12)
WAV2VEC2 = Model("wav2vec2-base", "Wav2Vec2ForCTC", layers=12)
