"""Text embeddings from a small local model. Do not load it in a process that carries audio."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from turntape.core.errors import TurntapeError, require_extra
from turntape.core.model_files import download_model_file

MODEL = "Xenova/all-MiniLM-L6-v2"
DIMENSIONS = 384
_MAX_TOKENS = 256  # The truncation length that the model's authors use.
_MAX_CHARACTERS = 8 * _MAX_TOKENS
_BATCH_SIZE = 32


class Embedder:
    """Runs the embedding model on all CPU cores. Thread-safe."""

    def __init__(self, model_path: Path, tokenizer_path: Path) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(str(tokenizer_path))
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        self._tokenizer.enable_padding()

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return a unit vector for each text, so that a dot product is a cosine similarity."""
        vectors = np.empty((len(texts), DIMENSIONS), np.float32)
        # Batches of similar length need less padding.
        indices_by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        for indices in batched(indices_by_length, _BATCH_SIZE, strict=False):
            encodings = self._tokenizer.encode_batch([texts[index][:_MAX_CHARACTERS] for index in indices])
            ids = np.array([encoding.ids for encoding in encodings], np.int64)
            mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            token_vectors = self._session.run(None, inputs)[0]
            sums = np.einsum("btd,bt->bd", token_vectors, mask.astype(np.float32))
            vectors[list(indices)] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors


def load_embedder() -> Embedder:
    """Load the model, downloading it on first use. Raises `TurntapeError` if it is unavailable."""
    require_extra("local", "onnxruntime", "tokenizers", "huggingface_hub")
    return Embedder(_download_file("onnx/model_quantized.onnx"), _download_file("tokenizer.json"))


def _download_file(filename: str) -> Path:
    try:
        return download_model_file(MODEL, filename)
    except Exception as error:  # The hub's client propagates the exceptions of whichever transport it uses.
        raise TurntapeError(
            f"Could not download {MODEL} from Hugging Face ({type(error).__name__}). "
            "Check the connection and the free disk space."
        ) from error
