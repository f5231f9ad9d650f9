"""Converts Whisper and Llama weights to CTranslate2's int8 format. Its own converter requires torch."""

import json
import shutil
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16, the dtype of SmolLM2, with numpy)
import numpy as np
from ctranslate2 import specs
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

from turntape.bot.local.files import WEIGHTS_FILE

LLAMA_FILES = ("config.json", "tokenizer.json", WEIGHTS_FILE)
WHISPER_FILES = ("generation_config.json", *LLAMA_FILES)
SOURCE_CONFIG_FILE = "source_config.json"


class _Weights:
    """Fills a spec one tensor at a time, so that the complete model is never in memory as floats."""

    def __init__(self, path: Path) -> None:
        self._file = safe_open(path, "numpy")
        self.names = set(self._file.keys())  # type: ignore[no-untyped-call]

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        return np.asarray(self._file.get_tensor(name), dtype=np.float32)  # type: ignore[no-untyped-call]

    def load_convolution(self, spec: Any, name: str) -> None:
        spec.weight = self[f"{name}.weight"]
        spec.bias = self[f"{name}.bias"]

    def load_norm(self, spec: Any, name: str) -> None:
        spec.gamma = self[f"{name}.weight"]
        if f"{name}.bias" in self.names:
            spec.beta = self[f"{name}.bias"]

    def load_linear(self, spec: Any, *names: str) -> None:
        """Quantize the weights of `names` to int8, and fuse them into one matrix."""
        parts = {name: self[f"{name}.weight"] for name in names}
        weight = np.concatenate(list(parts.values()))
        peak = np.abs(weight).max(axis=1)
        spec.weight_scale = 127 / np.where(peak > 1e-30, peak, np.float32(127))
        spec.weight = np.rint(weight * spec.weight_scale[:, None]).astype(np.int8)
        biases = {name: self[f"{name}.bias"] for name in names if f"{name}.bias" in self.names}
        if biases:
            spec.bias = np.concatenate(
                [biases.get(name, np.zeros(len(part), np.float32)) for name, part in parts.items()]
            )


def convert_whisper(sources: dict[str, Path], directory: Path) -> None:
    config = _read_config(sources, "whisper")
    weights = _Weights(sources[WEIGHTS_FILE])
    spec = specs.WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    weights.load_convolution(spec.encoder.conv1, "model.encoder.conv1")
    weights.load_convolution(spec.encoder.conv2, "model.encoder.conv2")
    weights.load_linear(spec.decoder.embeddings, "model.decoder.embed_tokens")
    weights.load_linear(spec.decoder.projection, "model.decoder.embed_tokens")
    for block, name in ((spec.encoder, "model.encoder"), (spec.decoder, "model.decoder")):
        block.position_encodings.encodings = weights[f"{name}.embed_positions.weight"]
        weights.load_norm(block.layer_norm, f"{name}.layer_norm")
        for index, layer in enumerate(block.layer):
            prefix = f"{name}.layers.{index}"
            _load_whisper_attention(weights, layer.self_attention, f"{prefix}.self_attn", "qkv")
            if block is spec.decoder:
                _load_whisper_attention(weights, layer.attention, f"{prefix}.encoder_attn", "q", "kv")
            weights.load_linear(layer.ffn.linear_0, f"{prefix}.fc1")
            weights.load_linear(layer.ffn.linear_1, f"{prefix}.fc2")
            weights.load_norm(layer.ffn.layer_norm, f"{prefix}.final_layer_norm")
    generation = json.loads(sources["generation_config.json"].read_bytes())
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    _save_model(spec, config, sources, directory)


def _load_whisper_attention(weights: _Weights, spec: Any, name: str, *groups: str) -> None:
    for linear, group in zip(spec.linear, (*groups, ["out"]), strict=True):
        weights.load_linear(linear, *(f"{name}.{part}_proj" for part in group))
    weights.load_norm(spec.layer_norm, f"{name}_layer_norm")


def convert_llama(sources: dict[str, Path], directory: Path) -> None:
    config = _read_config(sources, "llama")
    if config.get("rope_scaling"):
        raise ValueError("its rope_scaling is not supported")
    weights = _Weights(sources[WEIGHTS_FILE])
    spec = specs.TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        num_heads_kv=config["num_key_value_heads"],
        activation=specs.Activation.SWISH,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=config["rope_theta"],
    )
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    decoder = spec.decoder
    decoder.scale_embeddings = False
    weights.load_linear(decoder.embeddings, "model.embed_tokens")
    weights.load_linear(
        decoder.projection, "lm_head" if "lm_head.weight" in weights.names else "model.embed_tokens"
    )
    weights.load_norm(decoder.layer_norm, "model.norm")
    for index, layer in enumerate(decoder.layer):
        prefix = f"model.layers.{index}"
        weights.load_norm(layer.self_attention.layer_norm, f"{prefix}.input_layernorm")
        weights.load_linear(
            layer.self_attention.linear[0], *(f"{prefix}.self_attn.{part}_proj" for part in "qkv")
        )
        weights.load_linear(layer.self_attention.linear[1], f"{prefix}.self_attn.o_proj")
        weights.load_norm(layer.ffn.layer_norm, f"{prefix}.post_attention_layernorm")
        weights.load_linear(layer.ffn.linear_0, f"{prefix}.mlp.gate_proj")
        weights.load_linear(layer.ffn.linear_0_noact, f"{prefix}.mlp.up_proj")
        weights.load_linear(layer.ffn.linear_1, f"{prefix}.mlp.down_proj")
    _save_model(spec, config, sources, directory)


def _read_config(sources: dict[str, Path], model_type: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(sources["config.json"].read_bytes())
    if config.get("model_type") != model_type:
        raise ValueError(f"it is a {config.get('model_type')} model, and this stage runs {model_type} models")
    return config


def _save_model(spec: Any, config: dict[str, Any], sources: dict[str, Path], directory: Path) -> None:
    tokenizer = Tokenizer.from_file(str(sources["tokenizer.json"]))
    # One of Whisper's tokens is empty, and CTranslate2 identifies a multilingual model by it.
    tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    spec.register_vocabulary(
        [tokens.get(index, f"<unused {index}>") for index in range(config["vocab_size"])]
    )
    spec.validate()
    spec.optimize()  # Stores tied weights once.
    spec.save(str(directory))
    shutil.copyfile(sources["tokenizer.json"], directory / "tokenizer.json")
    shutil.copyfile(sources["config.json"], directory / SOURCE_CONFIG_FILE)
