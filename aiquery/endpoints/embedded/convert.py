"""Converts safetensors of the SmolLM2 family to 8-bit GGUF, without torch.

A conversion that overlooks a setting gives a model that runs and answers badly. So everything that
this module does not carry over is refused.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from aiquery.endpoints.embedded.reporter import Reporter
from aiquery.errors import SetupError

DESCRIPTION_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

_EIGHT_BIT = gguf.GGMLQuantizationType.Q8_0

# The one value that each setting may have, if it is there at all.
_PLAIN_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "rope_scaling": None,
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "quantization_config": None,
}
# What llama.cpp calls the `smollm` pre-tokenizer.
_SMOLLM_SPLITTING = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
]


class Conversion:
    """Checks and reads a model's description files when made; `write` adds the weights."""

    def __init__(self, repo: str, folder: Path) -> None:
        self._repo, self._folder = repo, folder
        self._writer = gguf.GGUFWriter(None, "llama")
        with self._refusing():
            config = self._read("config.json")
            self._config = {**config, **(config.get("rope_parameters") or {})}
            self._describe_network()
            self._describe_tokenizer()

    def write(self, weights: list[Path], target: Path, reporter: Reporter) -> None:
        reporter.begin("Converting it for llama.cpp", sum(path.stat().st_size for path in weights))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        done = 0
        with self._refusing():
            for path in weights:
                with SafetensorsLocal(path) as tensors:
                    for name, tensor in tensors.items():
                        if not name.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these itself
                            known = names.get_name(name, try_suffixes=(".weight",))
                            if known is None:
                                raise ValueError(f"it has an unknown tensor, {name}")
                            self._add_tensor(known, _as_floats(tensor))
                        done += tensor.data_range.size
                        reporter.update(done)
        self._writer.write_header_to_file(target)
        self._writer.write_kv_data_to_file()
        self._writer.write_tensors_to_file()
        self._writer.close()

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, AttributeError, FileNotFoundError) as error:
            cause = f"it does not state {error}" if isinstance(error, KeyError) else error
            raise SetupError(
                f"{self._repo} has no GGUF file and cannot be converted: {cause}. Only models built like "
                f"SmolLM2 can. Set local_model to a GGUF repository, often named {self._repo}-GGUF."
            ) from None

    def _read(self, name: str) -> Any:
        return json.loads((self._folder / name).read_bytes())

    def _describe_network(self) -> None:
        config, writer = self._config, self._writer
        for setting, plain in _PLAIN_LLAMA.items():
            if config.get(setting, plain) != plain:
                raise ValueError(f"its {setting} is {config[setting]!r}")
        self._heads = config["num_attention_heads"]
        self._kv_heads = config.get("num_key_value_heads") or self._heads
        head_size = config.get("head_dim") or config["hidden_size"] // self._heads
        writer.add_name(self._repo)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(head_size)
        writer.add_value_length(head_size)
        writer.add_rope_dimension_count(head_size)
        writer.add_rope_freq_base(config.get("rope_theta", 10_000))
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    def _describe_tokenizer(self) -> None:
        tokenizer, writer = self._read("tokenizer.json"), self._writer
        splitting = (tokenizer["pre_tokenizer"] or {}).get("pretokenizers")
        if (
            splitting != _SMOLLM_SPLITTING
            or tokenizer["model"]["type"] != "BPE"
            or tokenizer["model"].get("ignore_merges")
            or tokenizer["normalizer"]
        ):
            raise ValueError("its tokenizer splits text in another way")
        tokens = {id_: (text, gguf.TokenType.NORMAL) for text, id_ in tokenizer["model"]["vocab"].items()}
        for added in tokenizer["added_tokens"]:
            kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
            tokens[added["id"]] = added["content"], kind
        size = self._config["vocab_size"]
        if max(tokens) >= size:
            raise ValueError("its tokenizer has more tokens than the model")
        texts, kinds = zip(
            *(tokens.get(id_, (f"[PAD{id_}]", gguf.TokenType.UNUSED)) for id_ in range(size)), strict=True
        )
        special = gguf.SpecialVocab(self._folder, load_merges=True, n_vocab=size)
        if not special.chat_template:
            raise ValueError("it has no chat template, so it is not a chat model")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(texts)
        writer.add_token_types(kinds)
        special.add_to_gguf(writer, quiet=True)

    def _add_tensor(self, name: str, values: NDArray[np.float32]) -> None:
        heads = {"attn_q": self._heads, "attn_k": self._kv_heads}.get(name.split(".")[-2])
        if heads:  # transformers rotates each head's two halves, and llama.cpp its neighbouring rows
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        in_blocks = values.ndim == 2 and values.shape[1] % gguf.GGML_QUANT_SIZES[_EIGHT_BIT][0] == 0
        stored = _EIGHT_BIT if in_blocks else gguf.GGMLQuantizationType.F32
        self._writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)


def _as_floats(tensor: LocalTensor) -> NDArray[np.float32]:
    if tensor.dtype not in ("BF16", "F16", "F32"):
        raise ValueError(f"its weights are of type {tensor.dtype}")
    rows = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    return np.array(gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor.dtype]), np.float32)
