"""Loads each model once per process, and runs it outside the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from turntape.core.errors import require_extra


class ModelCache[Model]:
    """A stage's models, and the single thread that runs them for all calls."""

    def __init__(self, stage: str, load_model: Callable[[str, int], Model], *modules: str) -> None:
        self._load_model = load_model
        self._modules = ("huggingface_hub", *modules)
        self._models: dict[str, Model] = {}
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, thread_name_prefix=f"turntape-local-{stage}")

    def get(self, name: str, thread_count: int = 1) -> Model:
        """Return the model `name`. `thread_count` applies only if it is not loaded yet."""
        with self._lock:
            if name not in self._models:
                require_extra("local", *self._modules)
                self._models[name] = self._load_model(name, thread_count)
            return self._models[name]

    def run[Result](
        self, name: str, thread_count: int, function: Callable[[Model], Result]
    ) -> asyncio.Future[Result]:
        """Queue `function(model)`. It never starts if the future is cancelled while it is queued."""
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._executor, lambda: function(self.get(name, thread_count)))
